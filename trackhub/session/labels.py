"""Checking the labels that a user gives."""

from collections.abc import Iterable, Mapping
from itertools import islice

from trackhub.capture.limits import MAX_TEXT_LENGTH, check_key, storable_text
from trackhub.journal.labels import LabelChange
from trackhub.support.secrets import Masker

Tags = Iterable[str] | str | None

MAX_TAGS = 1_000


def label_change(
    name: str | None = None,
    project: str | None = None,
    group: str | None = None,
    notes: str | None = None,
    tags: Tags = None,
    untag: Tags = None,
) -> LabelChange:
    """Check and mask labels that a user has given. Tags in one string are parted by commas."""
    masker = Masker()

    def checked(label: str, text: str | None) -> str | None:
        if text is None:
            return None
        if not isinstance(text, str):
            raise TypeError(f"{label} must be a string, not {type(text).__name__}")
        if label == "notes" and len(text) <= MAX_TEXT_LENGTH:
            return masker.text(storable_text(text))
        if not text and label != "name":
            return text
        try:
            return masker.text(check_key(text))
        except ValueError as error:
            raise ValueError(f"{label} cannot be stored: {error}") from None

    def checked_tags(given: Tags) -> list[str]:
        return [tag for tag in (checked("a tag", tag) for tag in _tag_list(given)) if tag]

    return LabelChange(
        checked("name", name),
        checked("project", project),
        checked("group", group),
        checked("notes", notes),
        checked_tags(tags),
        checked_tags(untag),
    )


def _tag_list(tags: Tags) -> list[str]:
    if tags is None:
        return []
    if isinstance(tags, str):
        tags = [tag.strip() for tag in tags.split(",")]
    if isinstance(tags, Mapping) or not isinstance(tags, Iterable):
        raise TypeError(f"tags must be a list of strings, not {type(tags).__name__}")
    listed = list(islice(tags, MAX_TAGS + 1))
    if len(listed) > MAX_TAGS:
        raise ValueError(f"there are more tags than the limit of {MAX_TAGS:,}")
    return listed
