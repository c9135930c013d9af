"""Reading back what the clients of Neptune and Polyaxon have stored offline."""

import base64
import json
import re
from pathlib import Path

from tests.backends.readers import files_below
from trackhub.testing import Point, Stored


def neptune_fields(folder):
    """The operations of the one offline run below `folder`, played in order, under the rules of Neptune's server."""
    from neptune.internal.operation import Operation

    (queue,) = Path(folder).glob("**/.neptune/offline/run__*")
    fields, kinds, refused = {}, {}, []
    logs = sorted(queue.glob("data-*.log"), key=lambda file: int(file.stem[5:]))
    for line in (line for file in logs for line in file.read_text().splitlines()):
        operation = Operation.from_dict(json.loads(line)["obj"])
        path, kind = "/".join(operation.path), type(operation).__name__
        if kind == "DeleteAttribute":
            del fields[path], kinds[path]
        elif kind in ("ClearFloatLog", "ClearStringLog", "ClearImageLog"):
            fields[path], kinds[path] = [], f"Log{kind[5:-3]}s"
        elif kind == "ConfigFloatSeries":
            continue
        elif kind == "AddStrings":
            fields[path] = {*fields.get(path, ()), *operation.values}
        elif kind == "RemoveStrings":
            fields[path] -= set(operation.values)
        elif kinds.setdefault(path, kind) != kind:
            refused.append((path, kind))
        elif kind.startswith("Log"):
            series = fields.setdefault(path, [])
            for entry in operation.values:
                rises = not series or entry.step is None or entry.step > series[-1].step
                (series if rises else refused).append(Point(entry.step, entry.value, entry.ts))
        elif kind == "UploadFile":
            fields[path] = Path(operation.file_path or queue / "upload_path" / operation.tmp_file_name).read_bytes()
        else:
            fields[path] = getattr(operation, "value", getattr(operation, "values", None))
    assert not [path for path in fields for other in fields if other.startswith(f"{path}/")], "a field is a folder"
    return fields, refused


def read_neptune(folder):
    """Offline nothing is refused, so a repeat counts twice. What lies in `extra/` is joined to its key."""
    (fields, refused), stored = neptune_fields(folder), Stored()
    for path, value in fields.items():
        key = re.sub(r"^extra/\d+/(?!trackhub/source|monitoring/)", "", path)
        if isinstance(value, bytes):
            stored.files[key] = value
        elif key.startswith("params/"):
            stored.params[key.removeprefix("params/")] = value
        elif key.startswith("summary/"):
            stored.summary[key.removeprefix("summary/")] = value
        elif key.startswith("trackhub/source/"):
            stored.source[key.removeprefix("trackhub/source/")] = value
        elif key.startswith("monitoring/") and isinstance(value, list):
            stored.system[key.removeprefix("monitoring/")] = [point.value for point in value]
        elif isinstance(value, list) and value and isinstance(value[0], Point):
            for point in value:
                _read_neptune_entry(key, point, stored)
    for series in stored.scalars.values():
        series += [point for point in refused if point in series]
    stored.status, stored.failure = fields.get("trackhub/status"), fields.get("trackhub/failure", "")
    stored.labels = {label: fields.get(f"trackhub/{label}") for label in ("project", "group")}
    stored.labels |= {
        "name": fields.get("sys/name"),
        "notes": fields.get("sys/description"),
        "tags": fields.get("sys/tags"),
    }
    assert fields["sys/failed"] == (stored.status in ("failed", "killed"))
    return stored


def _read_neptune_entry(key, point, stored):
    if isinstance(point.value, float):
        stored.scalars.setdefault(key, []).append(point)
    elif not isinstance(point.value, str):
        stored.images.append(base64.b64decode(point.value.data))
    elif point.value.startswith('{"range":'):
        stored.histograms.append(json.loads(point.value)["counts"])
    else:
        stored.texts.append(point.value)


def read_polyaxon(folder):
    """The one offline run at or below `folder`."""
    from polyaxon.schemas import V1Run

    (file,) = Path(folder).glob("**/run.plx.json")
    run, stored = V1Run.read(json.loads(file.read_text())), read_polyaxon_files(file.parent)
    stored.params, stored.summary = run.inputs or {}, run.outputs or {}
    stored.failure = run.status_conditions[-1].message or ""
    for entry in json.loads((file.parent / "lineages.plx.json").read_text()) if stored.summary else ():
        if entry["kind"] == "coderef":
            stored.source = entry["summary"] | {"remote": entry["summary"].get("url")}
    stored.labels = {label: (run.meta_info or {}).get(f"trackhub_{label}") for label in ("project", "group")}
    stored.labels |= {"name": run.name, "notes": run.description, "tags": run.tags}
    stored.status = {"succeeded": "finished", "stopped": "killed"}.get(run.status, run.status)
    return stored


def read_polyaxon_files(folder):
    from traceml.events import V1Events

    stored = Stored(files=files_below(folder / "outputs"))
    for file in folder.glob("events/*/*.plx"):
        kind = file.parent.name
        table = V1Events.read(kind=kind, name=file.stem, data=str(file)).df
        values = [] if kind == "text" and table.empty else table[kind].tolist()  # Such a file has no header.
        if kind == "metric":
            times = [stamp.timestamp() for stamp in table.timestamp]
            stored.scalars[file.stem] = list(map(Point, table.step.tolist(), values, times))
        elif kind == "text":
            stored.texts += values
        elif kind == "histogram":
            stored.histograms += [json.loads(value)["values"] for value in values]
        elif kind in ("audio", "video", "dataframe"):
            paths = [json.loads(value)["path"] for value in values]
            stored.files |= {path: (folder / path).read_bytes() for path in paths}
        elif kind == "image":
            stored.images += [(folder / json.loads(value)["path"]).read_bytes() for value in values]
    return stored
