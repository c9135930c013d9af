"""The one way to choose among runs: by conditions, tags and status."""

from collections.abc import Iterable, Mapping

from trackhub.analysis.where import parse_where
from trackhub.runs.overview import Overview
from trackhub.support.suggestions import hint

STATUSES = ("running", "finished", "failed", "killed", "diverged")
Texts = str | Iterable[str] | None


class Selection:
    """Chooses the runs that meet every condition, have every tag, and have any of the statuses."""

    def __init__(self, where: Texts = None, tags: Texts = None, status: Texts = None) -> None:
        self.where = _listed(where)
        self.tags = set(between_commas(tags))
        self.statuses = {word.lower() for word in between_commas(status)}
        for word in sorted(self.statuses):
            if word not in STATUSES:
                raise ValueError(f"there is no status {word!r}{hint(word, STATUSES)}")

    def __bool__(self) -> bool:
        return bool(self.where or self.tags or self.statuses)

    def apply(self, runs: Mapping[str, Overview]) -> dict[str, Overview]:
        """Return the chosen runs. Raises `ValueError` for a condition that is malformed or names nothing."""
        tests = [parse_where(text, runs.values()) for text in self.where]
        return {label: run for label, run in runs.items() if self._allows(run) and all(test(run) for test in tests)}

    def _allows(self, run: Overview) -> bool:
        statuses = {run.status, "diverged"} if run.diverged else {run.status}
        return self.tags.issubset(run.tags) and (not self.statuses or bool(self.statuses & statuses))


def between_commas(texts: Texts) -> list[str]:
    """Return the words of an option that is repeatable, and takes several between commas."""
    return [word.strip() for text in _listed(texts) for word in text.split(",") if word.strip()]


def _listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())
