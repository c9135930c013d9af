"""The file names of one handler's checkpoints: making them, and knowing them again."""

import re
from dataclasses import dataclass
from string import Formatter
from typing import Any

SCORE_DECIMALS = range(4, 31)
"""A name shows the first number of decimals that tells its score from those of the kept checkpoints."""

_VARYING_FIELDS = {"global_step": r" *-?\d+", "score": r" *-?(?:\d+(?:\.\d+)?|inf)", "name": ".+"}
"""The fields that may differ between a handler's files, and what they look like."""


def default_pattern(with_prefix: bool, with_score: bool, with_score_name: bool, with_global_step: bool) -> str:
    """Return the default file name pattern, with the parts asked for."""
    if not with_score and (with_score_name or not with_global_step):
        raise ValueError("without with_score, a pattern needs with_global_step and cannot have with_score_name")
    parts = ["{filename_prefix}", "{name}"] if with_prefix else ["{name}"]
    if with_global_step:
        parts.append("{global_step}")
    if with_score:
        parts.append("{score_name}={score}" if with_score_name else "{score}")
    return "_".join(parts) + ".{ext}"


def format_score(score: float, decimals: int = SCORE_DECIMALS[0]) -> str:
    """Return a score as it appears in a file name."""
    return str(score) if isinstance(score, int) else f"{score:.{decimals}f}"


@dataclass(frozen=True, kw_only=True)
class Naming:
    """How one handler names its files."""

    pattern_with_step: str
    pattern_without_step: str
    prefix: str
    name: str | None  # Of what is saved. None until a `ModelCheckpoint` is given its objects.
    score_name: str | None
    extension: str
    has_score: bool
    has_step: bool
    other_names: tuple[str, ...] = ()  # What `name` may have been in an earlier job.

    def basename(self) -> str:
        """Return the part that all the names share, for a save handler's metadata."""
        name = self._fixed_fields().get("name", "checkpoint")
        return "_".join(part for part in (self.prefix, name) if part)

    def filename(self, step: int | None, **fields: Any) -> str:
        """Return the name for a step. `fields` has the `score`, and may replace other fields."""
        pattern = self.pattern_without_step if step is None else self.pattern_with_step
        return pattern.format(**{"name": "checkpoint", "global_step": step, **self._fixed_fields(), **fields})

    def regex(self) -> re.Pattern[str]:
        """Return what matches every name of this handler, with a group for each field that varies."""
        fixed = self._fixed_fields()
        if not self.has_score:
            fixed["score"] = None
        if not self.has_step:
            fixed["global_step"] = None
        pattern = self.pattern_with_step if self.has_step else self.pattern_without_step
        parts = []
        grouped = set()
        for literal, field, spec, _ in Formatter().parse(pattern):
            parts.append(re.escape(literal))
            if field is None:
                continue
            if field == "name" and self.other_names:
                parts.append(f"(?:{'|'.join(re.escape(_flat(name)) for name in (self.name, *self.other_names))})")
            elif field in fixed:
                parts.append(re.escape(format(fixed[field], spec or "")))
            elif field in grouped:
                parts.append(f"(?:{_VARYING_FIELDS[field]})")
            elif field in _VARYING_FIELDS:
                parts.append(f"(?P<{field}>{_VARYING_FIELDS[field]})")
                grouped.add(field)
            else:
                choices = sorted({*fixed, *_VARYING_FIELDS})
                raise ValueError(f"filename_pattern has the field {field!r}; it may use {choices}")
        return re.compile("".join(parts))

    def _fixed_fields(self) -> dict[str, Any]:
        fields = {"filename_prefix": self.prefix, "ext": self.extension, "score_name": _flat(self.score_name)}
        if self.name is not None:
            fields["name"] = _flat(self.name)
        return fields


def _flat(name: object) -> str:
    """Keep a name such as `val/accuracy` from becoming a folder."""
    return str(name).replace("/", "_")
