"""The source for the `trainer_state.json` of Transformers."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trackhub.journal.records import End, Entry, Params, Scalars
from trackhub.sources.base import Source, SourceRun
from trackhub.sources.files import name_below, version_of, walk_folders
from trackhub.sources.settings_files import params_beside, settings_files
from trackhub.sources.trainings import numbered
from trackhub.sources.values import new_rows

FILE_NAME = "trainer_state.json"
MAX_FILE_BYTES = 500_000_000
SETTINGS = ("max_steps", "num_train_epochs", "train_batch_size", "logging_steps", "eval_steps", "save_steps")
TOP_BYTES = 100_000
_GLOBAL_STEP = re.compile(rb'"global_step":\s*([0-9]{1,19})')
_FIRST_ENTRY = re.compile(rb'"log_history":\s*\[\s*(\{[^}]*\})')
_NO_ENTRY = re.compile(rb'"log_history":\s*(\[\s*\])')
_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")


class TrainerStateSource(Source):
    """Each checkpoint has the history so far, so a training is read from its latest state."""

    def find(self, location: str) -> Iterator[SourceRun]:
        states: dict[Path, list[Path]] = {}
        for folder in walk_folders(location):
            if folder.path / FILE_NAME in folder.files:
                home = folder.path.parent if _CHECKPOINT.fullmatch(folder.path.name) else folder.path
                states.setdefault(home, []).append(folder.path / FILE_NAME)
        for home, paths in states.items():
            # Another training in the same folder begins otherwise, and is another run.
            trainings: dict[str, list[Path]] = {}
            for path in sorted(paths, key=lambda path: path.stat().st_mtime):
                trainings.setdefault(_near_top(path, _FIRST_ENTRY), []).append(path)
            if len(trainings) > 1:  # Such a state was saved before anything was logged, or is damaged.
                trainings[""] = [path for path in trainings.pop("", []) if not _near_top(path, _NO_ENTRY)]
            for index, (first_entry, own) in enumerate(item for item in trainings.items() if item[1]):
                latest, name = max(own, key=_place_in_training), numbered(name_below(home, location), index)
                version = version_of([latest, *settings_files(latest.parent)])
                yield SourceRun(f"{home.resolve()} {first_entry}", name, latest, version=version)

    def read(self, run: SourceRun) -> Iterator[Entry]:
        assert run.path is not None
        state, time = _load(run.path), run.path.stat().st_mtime
        settings = {name: state[name] for name in SETTINGS if state.get(name) is not None}
        yield Params(time, params_beside(run.path.parent, run).values | settings | (state.get("trial_params") or {}))
        yield from new_rows(run, lambda: _rows(state["log_history"], time, run))
        has_ended = state.get("global_step", 0) >= state.get("max_steps", 0)
        # With token counts, every entry has `train_runtime`, so that does not mark the closing one.
        has_summary = any("total_flos" in entry for entry in state["log_history"] if isinstance(entry, dict))
        yield End(time, "finished" if has_ended or has_summary else "killed", guessed=not has_summary)


def _place_in_training(path: Path) -> tuple[int, bool]:
    """Of two states at one step, the one beside the checkpoints was saved later."""
    is_checkpoint = _CHECKPOINT.fullmatch(path.parent.name) is not None
    return int(_near_top(path, _GLOBAL_STEP) or 0), not is_checkpoint


def _near_top(path: Path, pattern: re.Pattern[bytes]) -> str:
    """Return a part of a file's beginning, without white space. Looking for runs must not parse whole histories."""
    with path.open("rb") as file:
        found = pattern.search(file.read(TOP_BYTES))
    return b"".join(found[1].split()).decode(errors="replace") if found else ""


def _load(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        state = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise ValueError(f"{path} has no list named log_history")
    return state


def _rows(history: list[Any], time: float, run: SourceRun) -> Iterator[Scalars]:
    for entry in history:
        if not isinstance(entry, dict) or not isinstance(entry.get("step"), int):
            run.left_out["entries without a step"] += 1
            continue
        numbers = {key: float(value) for key, value in entry.items() if isinstance(value, int | float)}
        if len(numbers) < len(entry):
            run.left_out["values that are not numbers"] += len(entry) - len(numbers)
        del numbers["step"]
        if numbers:
            yield Scalars(time, entry["step"], numbers)
