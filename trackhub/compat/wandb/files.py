"""The values that have no kind of record, and are kept as files: figures, 3D objects, boxes and masks."""

import io
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from trackhub.loggers.hub import HubLogger

Files = dict[str, bytes]
"""Each one's content, by its name."""


def log_files(files: Files, logger: HubLogger, key: str, step: int) -> None:
    """Log one file, or several as a folder."""
    with tempfile.TemporaryDirectory(prefix="trackhub-media-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        logger.log_artifact(folder if len(files) > 1 else Path(folder, *files), name=key, step=step)


def files_of(given: Any, file_type: str | None = None) -> Files:
    """Return a path, an open file, a Plotly figure, or the points of a cloud or a scene, in W&B's own format."""
    if isinstance(given, str | os.PathLike):
        return {"object" + "".join(Path(given).suffixes[-2:]): Path(given).read_bytes()}
    if hasattr(given, "read"):
        given.seek(0)
        content = given.read()
        name = f"object.{Path(file_type or getattr(given, 'name', 'bin')).name.rpartition('.')[2]}"
        return {name: content.encode() if isinstance(content, str) else content}
    if hasattr(given, "to_plotly_json"):
        return {"figure.plotly.json": given.to_json().encode()}
    return {"object.pts.json": _as_json(given)}


def overlays_of(boxes: Mapping[str, Any] | None, masks: Mapping[str, Any] | None, classes: Any) -> Files:
    """Return an image's layers: `layers.json` has the boxes and the classes' names, and names each mask's file."""
    files: Files = {}
    layers: dict[str, Any] = {"boxes": {}, "masks": {}, "classes": getattr(classes, "_class_set", classes)}
    for name, layer in (boxes or {}).items():
        is_plain = isinstance(layer, Mapping)
        layers["boxes"][name] = layer if is_plain else {"box_data": layer._val, "class_labels": layer._class_labels}
    for number, (name, layer) in enumerate((masks or {}).items()):
        mask = layer if isinstance(layer, Mapping) else getattr(layer, "_val", {"path": layer._path})
        file = f"mask_{number}.png"
        files[file] = Path(mask["path"]).read_bytes() if "path" in mask else _as_png(mask["mask_data"])
        layers["masks"][name] = {"path": file, "class_labels": mask.get("class_labels")}
    return files | {"layers.json": _as_json(layers)} if boxes or masks else {}


def _as_png(mask: Any) -> bytes:
    classes = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
    file = io.BytesIO()
    PIL.Image.fromarray(classes.astype(np.uint8 if classes.max() < 2**8 else np.uint16)).save(file, "png")
    return file.getvalue()


def _as_json(value: Any) -> bytes:
    return json.dumps(value, default=lambda array: array.tolist()).encode()
