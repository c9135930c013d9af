"""Finding runs of event files, and reading their events."""

import hashlib
import heapq
import os
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain, groupby, islice, repeat
from operator import itemgetter
from typing import Any

from trackhub.journal.records import End, Entry, Labels, Params, Scalars, Text
from trackhub.sources.base import NewProcess, Source, SourceRun
from trackhub.sources.files import name_below, version_of, walk_folders
from trackhub.sources.settings_files import params_beside, settings_files
from trackhub.sources.tensorboard.folders import OWN_FILE, Part, RunFolders
from trackhub.sources.tensorboard.purges import Purges
from trackhub.sources.tensorboard.summaries import own_hparams, records_in
from trackhub.sources.trainings import numbered
from trackhub.sources.values import own_params
from trackhub.support.framing.tensorboard import EventFile
from trackhub.support.notices import warn
from trackhub.support.secrets import Masker

MAX_KNOWN_LAYOUTS = 100_000
FRAME_BYTES = 16
LABEL_LENGTH = 8
_OWN_PARAMS_FILE = ".tfevents.0.trackhub-"
_LABEL_LINE = re.compile(r"^(name|project|group|tags): (.*)$|^(notes): ((?s:.*))", re.MULTILINE)
# A plain event is its time, its step unless that is 0, and a summary of one scalar, which ends in the value.
_TIME_FIELD = 0x09
_TIME_BYTES = 9
_TIME = struct.Struct("<xd")
_STEP = re.compile(rb"\x10[\x80-\xff]{0,9}[\x00-\x7f]|")
_VALUE_BYTES = 4


class TensorboardSource(Source):
    """Event files of PyTorch, Lightning, Keras and TensorFlow. Each training in a folder is a run."""

    requires = {"tensorboard": "tensorboard", "google_crc32c": "google-crc32c"}

    def __init__(self) -> None:
        self._folders = RunFolders()

    def find(self, location: str) -> Iterator[SourceRun]:
        files = {}
        for folder, paths in walk_folders(location):
            event_files = [path for path in paths if "tfevents" in path.name]
            if event_files:
                files[folder] = event_files
        for home, all_parts in self._folders.runs_among(files).items():
            trainings = self._folders.trainings_among(all_parts)
            for index, parts in enumerate(trainings):
                first = next((part.path for part in parts if _OWN_PARAMS_FILE not in part.path.name), parts[0].path)
                later = [part for training in trainings[index + 1 :] for part in training]
                version = version_of([*(part.path for part in parts), *([] if later else settings_files(home))])
                name = numbered(_without_host(name_below(home, location), first.name), index)
                run = SourceRun(f"{home.resolve()} {first.name}", name, home, version=version, details=(parts, later))
                run.origin = first.name.partition(OWN_FILE)[2][:LABEL_LENGTH] or None
                run._defaults_to_step_0 = run.origin is None
                yield run

    def read(self, run: SourceRun) -> Iterator[Entry]:
        assert run.path is not None
        parts, later = run.details
        # A later training has overwritten the files of the others.
        params = Params(0, {}) if later else params_beside(run.path, run)
        yield params
        if not all(_PartReader(run, part, set()).is_new for part in later):  # It had yet to show what it is.
            yield from _start_again(run)
            run.state.pop("process", None)
        readers = [_PartReader(run, part, set(params.values)) for part in parts]
        is_own = any(reader.is_own for reader in readers)
        yield from (_own_records if is_own else _merged_records)(run, readers)
        run.left_out += Counter(f"{reader.trouble} ends of event files" for reader in readers if reader.trouble)
        if run.state.get("ending"):
            yield End(*run.state["ending"])


def _merged_records(run: SourceRun, readers: list["_PartReader"]) -> Iterator[Entry]:
    """Yield the records of all files in the order in which they were logged, since a resume supersedes by that.

    A process begins one file in each series, so a second file there is the next process's.
    """
    begun = run.state.setdefault("process", list(run.state["offsets"]))
    has_new_process = any(reader.series in begun and reader.is_new and any(reader.batches()) for reader in readers)
    if has_new_process and len(run.state["offsets"]) > 1:
        # Each file is flushed in its own time, so the earlier imports may have got their events out of order.
        yield from _start_again(run)
        begun.clear()
    merged = heapq.merge(*(zip(repeat(reader), reader.events()) for reader in readers), key=_time_of)
    for reader, stretch in groupby(merged, itemgetter(0)):
        if reader.is_new:
            if reader.series in begun:
                yield NewProcess(0)
                begun.clear()
            begun.append(reader.series)
        yield from reader.take(map(itemgetter(1), stretch))


def _time_of(item: tuple[object, bytes]) -> float:
    """Return an event's time, which is its first field."""
    _, data = item
    return _TIME.unpack_from(data)[0] if len(data) >= _TIME_BYTES and data[0] == _TIME_FIELD else 0.0


@cache
def _time_and_value_reader(size: int) -> Callable[[bytes], tuple[float, float]]:
    """Return what unpacks the two from a plain event of this size."""
    return struct.Struct(f"<xd{size - _TIME_BYTES - _VALUE_BYTES}xf").unpack


def _own_records(run: SourceRun, readers: list["_PartReader"]) -> Iterator[Entry]:
    """Yield what TensorBoard shows of a folder that trackhub wrote."""
    for reader in readers:
        if reader.has_own_params:  # That file is replaced as a whole.
            reader.forget()
    purges = _purges_in(readers)
    if purges.marks.keys() & run.state["owners"].keys():
        yield from _start_again(run)
        purges = _purges_in(readers)
    events = islice(((reader, data) for reader in readers for data in reader.events()), purges.events)
    for number, (reader, data) in enumerate(events, 1):
        yield from reader.take([data], partial(purges.hides, number))


def _purges_in(readers: list["_PartReader"]) -> Purges:
    purges = Purges()
    for reader in readers:
        for data in reader.events():
            purges.note(reader.parse(data) or reader.parse(b""))
    return purges


def _start_again(run: SourceRun) -> Iterator[Entry]:
    yield NewProcess(0, replaces_all=True)
    run.state["offsets"].clear()


def _without_host(name: str, file_name: str) -> str:
    """Torch names a folder by the time and the host, which is also in the names of its files."""
    parts = file_name.split(".")[4:]
    for end in range(len(parts), 0, -1):
        name = re.sub(rf"(?<=[0-9]{{2}}-[0-9]{{2}}-[0-9]{{2}})_{re.escape('.'.join(parts[:end]))}", "", name)
    return name


class _PartReader:
    """Reads what is new in one event file."""

    def __init__(self, run: SourceRun, part: Part, in_yaml: set[str]) -> None:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event

        self._event = Event
        self._errors = (DecodeError, ValueError, TypeError, IndexError, KeyError, OverflowError)
        self._run = run
        self._part = part
        self._in_yaml = in_yaml
        """The params that a YAML file has given in their own types."""
        self.series = part.series
        self.is_own = OWN_FILE in part.path.name
        self.has_own_params = _OWN_PARAMS_FILE in part.path.name
        self.trouble: str | None = None
        # A file's name has its host in it, which stays behind.
        self._name = hashlib.sha256(os.fsencode(part.path.name)).hexdigest()[:16]
        self._offsets: dict[str, dict[str, int]] = run.state.setdefault("offsets", {})
        self._plugins: dict[str, str] = run.state.setdefault("plugins", {})
        """Only the first value of a tag need name its plugin."""
        self._owners: dict[str, str] = run.state.setdefault("owners", {})
        """The series of files that each key belongs to."""
        self._keys: dict[bytes, str] = {}
        """The key for the bytes between a plain event's step and value. Knowing them spares protobuf, which is slow."""

    @property
    def is_new(self) -> bool:
        """Whether no event of the file has been taken."""
        return self._name not in self._offsets.get(self.series, ())

    def forget(self) -> None:
        """Have the file read from its start."""
        self._offsets.get(self.series, {}).pop(self._name, None)

    def events(self) -> Iterator[bytes]:
        """Return the events that have not been taken."""
        return chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[bytes]]:
        """Yield them some at a time. The file is closed in between, since a run may have too many to keep open."""
        file = EventFile(self._part.path, self._offsets.get(self.series, {}).get(self._name, 0))
        while batch := next(file.batches(), None):
            yield batch
        self.trouble = file.trouble

    def take(self, events: Iterable[bytes], is_hidden: Callable[[str, int], bool] | None = None) -> Iterator[Entry]:
        """Yield the next events' records, less those whose tag and step are hidden, and note each event as taken."""
        offsets, name, keys = self._offsets.setdefault(self.series, {}), self._name, self._keys
        offset = offsets.get(name, 0)
        step_field, step, step_end = b"", 0, 0
        for data in events:
            if not (step_field and data.startswith(step_field, _TIME_BYTES)):
                step_field = _STEP.match(data, _TIME_BYTES)[0]  # type: ignore[index]
                step, step_end = self._event.FromString(step_field).step, _TIME_BYTES + len(step_field)
            key, size = keys.get(data[step_end:-_VALUE_BYTES]), len(data)
            if key is None or data[0] != _TIME_FIELD:
                yield from self._decode(data, is_hidden)
            else:
                time, value = _time_and_value_reader(size)(data)
                yield Scalars(time, step, {key: value})
            offset += size + FRAME_BYTES
            offsets[name] = offset

    def parse(self, data: bytes) -> Any:
        """Return an event, or None if it is damaged."""
        try:
            return self._event.FromString(data)
        except self._errors:
            return None

    def _decode(self, data: bytes, is_hidden: Callable[[str, int], bool] | None) -> Iterator[Entry]:
        event = self.parse(data)
        if event is None:
            self._run.left_out["damaged events"] += 1
            return
        kind, values = event.WhichOneof("what"), event.summary.value
        if kind in ("graph_def", "meta_graph_def"):
            self._run.left_out["graphs"] += 1
        if is_hidden:
            values = [value for value in values if not is_hidden(value.tag, event.step)]
        numbers = {}
        for value in values:
            if value.WhichOneof("value") == "simple_value":
                numbers[self._key_for(value.tag)] = value.simple_value
            elif not (self.is_own and value.HasField("obsolete_old_style_histogram")):  # That only drops points.
                yield from self._others(value, event.wall_time, event.step)
        if numbers:
            self._run.state.pop("ending", None)
            yield Scalars(event.wall_time, event.step, numbers)
        if not is_hidden and len(values) == len(numbers) == 1 and len(self._keys) < MAX_KNOWN_LAYOUTS:
            plain = self._event(summary={"value": [{"tag": values[0].tag, "simple_value": 1.0}]})
            self._keys[plain.SerializeToString()[:-_VALUE_BYTES]] = self._key_for(values[0].tag)

    def _key_for(self, tag: str) -> str:
        """Return a tag's key. Two folders' curves are two in TensorBoard, so they never get one key."""
        key, series = self._part.key_for(tag), self._part.series
        if self._owners.setdefault(key, series) == series:
            return key
        other_key = f"{key} ({self._part.path.parent.name})"
        if other_key not in self._owners:
            self._owners[other_key] = series
            message = f"two folders of the run {self._run.name!r} give the key {key!r}, so one is now {other_key!r}"
            warn(Masker().text(f"{message}; --rename can give it another name"))
        return other_key

    def _others(self, value: Any, time: float, step: int) -> Iterator[Entry]:
        key = self._key_for(value.tag)
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(key, "")
        if plugin:
            self._plugins[key] = plugin
        try:
            for record in records_in(value, plugin, key, time, step, self._run):
                if self.is_own:
                    yield from self._as_it_was_logged(record, value)
                elif isinstance(record, Params):
                    yield Params(time, {key: param for key, param in record.values.items() if key not in self._in_yaml})
                else:
                    yield record
        except self._errors:
            self._run.left_out["damaged values"] += 1

    def _as_it_was_logged(self, record: Entry, value: Any) -> Iterator[Entry]:
        """Undo the forms in which trackhub shows what TensorBoard has no place for."""
        if isinstance(record, Params):
            if self.has_own_params:  # The others are older.
                yield from own_params(record.time, own_hparams(value))
        elif not isinstance(record, Text) or not record.key.startswith("trackhub/"):
            yield record
        elif record.key == "trackhub/status" and record.text in ("finished", "failed", "killed"):
            self._run.state["ending"] = record.time, record.text
        elif record.key == "trackhub/labels":
            lines = {found[1] or found[3]: found[2] or found[4] for found in _LABEL_LINE.finditer(record.text)}
            tags = lines["tags"].split(", ") if "tags" in lines else []
            name = lines.get("name", self._run.name)
            yield Labels(record.time, name, lines.get("project"), lines.get("group"), tags, lines.get("notes"))
        elif record.key.startswith("trackhub/artifacts/"):
            self._run.left_out["artifacts that are kept elsewhere"] += 1
        elif record.key != "trackhub/params":
            yield record
