"""The values of TensorBoard's summaries, as records."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trackhub.journal.records import Audio, Entry, Histogram, Image, Params, Scalars, Text
from trackhub.sources.base import SourceRun
from trackhub.sources.values import histogram_of, preformatted, table_of, typed

MAX_TENSOR_ELEMENTS = 1_000_000
_TEXT_SUFFIX = "/text_summary"
PARAMS_TAG = "_hparams_/session_start_info"
_NAMES_OF_PLUGINS = {"pr_curves": "PR curves", "mesh": "meshes", "graph_keras_model": "graphs"}
_OWN_TABLE = re.compile(r"<table><thead>(.*)</thead><tbody>(.*)</tbody></table>", re.DOTALL)


def records_in(value: Any, plugin: str, key: str, time: float, step: int, run: SourceRun) -> Iterator[Entry]:
    """Yield the records for a value that is not a plain scalar. `plugin` is the one that its tag has named."""
    kind = value.WhichOneof("value")
    if plugin == "hparams":
        if value.tag == PARAMS_TAG:
            yield Params(time, hparams_in(value))
    elif kind == "image":
        yield Image(time, key, step, _file_of(value.image.encoded_image_string, "image", run), 0, 0)
    elif kind == "audio":
        sound = _file_of(value.audio.encoded_audio_string, "audio.wav", run)
        yield Audio(time, key, step, sound, round(value.audio.sample_rate) or None)
    elif kind == "histo":
        yield _old_histogram(value.histo, key, time, step)
    elif kind == "tensor":
        yield from _records_in_tensor(value.tensor, plugin, key, time, step, run)
    else:
        run.left_out["values of an unknown kind"] += 1


def hparams_in(value: Any) -> dict[str, Any]:
    """Return the params of a session's start. TensorBoard has only floats, so whole ones become integers."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    stored = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info.hparams
    params = {}
    for key, item in sorted(stored.items()):
        kind = item.WhichOneof("kind")
        param = getattr(item, kind) if kind in ("number_value", "string_value", "bool_value") else None
        is_whole = isinstance(param, float) and param.is_integer() and abs(param) < 2**53
        params[key] = int(param or 0) if is_whole else param
    return params


def own_hparams(value: Any) -> dict[str, Any]:
    """Return the params that trackhub stored, which has written lists and None as JSON."""
    params = hparams_in(value)
    for key, param in params.items():
        if param == "null" or (isinstance(param, str) and isinstance(typed(param), list)):
            params[key] = json.loads(param)
    return params


def _records_in_tensor(tensor: Any, plugin: str, key: str, time: float, step: int, run: SourceRun) -> Iterator[Entry]:
    strings = list(tensor.string_val)
    if plugin in ("scalars", "") and not strings and all(dimension.size == 1 for dimension in tensor.tensor_shape.dim):
        yield Scalars(time, step, {key: float(_array(tensor).item())})
    elif plugin == "text":
        text = "\n".join(item.decode(errors="replace") for item in strings)
        yield _text_or_table(text, key.removesuffix(_TEXT_SUFFIX), time, step)
    elif plugin == "images":
        pictures = strings[2:]  # The width and the height come first.
        for name, picture in zip(_numbered(key, len(pictures)), pictures, strict=True):
            yield Image(time, name, step, _file_of(picture, "image", run), 0, 0)
    elif plugin == "audio":
        sounds = strings[::2]  # Each has a label after it.
        for name, sound in zip(_numbered(key, len(sounds)), sounds, strict=True):
            yield Audio(time, name, step, _file_of(sound, "audio.wav", run))
    elif plugin == "histograms":
        bins = _array(tensor).reshape(-1, 3)
        yield histogram_of(time, key, step, [*bins[:1, 0], *bins[:, 1]], bins[:, 2].tolist())
    else:
        run.left_out[_NAMES_OF_PLUGINS.get(plugin, f"values of the plugin {plugin or 'tensors'}")] += 1


def _array(tensor: Any) -> Any:
    from tensorboard.util.tensor_util import make_ndarray

    sizes = [dimension.size for dimension in tensor.tensor_shape.dim]
    if min(sizes, default=0) < 0 or np.prod(sizes, dtype=object) > MAX_TENSOR_ELEMENTS:
        raise ValueError("the tensor is too large")
    return make_ndarray(tensor)


def _old_histogram(histo: Any, key: str, time: float, step: int) -> Histogram:
    """It has right edges only, and the outer ones may be the largest floats."""
    filled = np.flatnonzero(histo.bucket)
    first, last = (int(filled[0]), int(filled[-1])) if len(filled) else (0, 0)
    edges = [histo.min, *histo.bucket_limit[first:last], histo.max]
    record = histogram_of(time, key, step, edges, histo.bucket[first : last + 1])
    record.sum, record.sum_squares = histo.sum, histo.sum_squares
    return record


def _text_or_table(markup: str, key: str, time: float, step: int) -> Entry:
    table = _OWN_TABLE.fullmatch(markup)
    if table is not None:
        rows = [[typed(cell) if cell else None for cell in _cells(row)] for row in table[2].split("</tr>")[:-1]]
        return table_of(time, key, step, _cells(table[1]), rows)
    plain = preformatted(markup)
    return Text(time, key, step, markup if plain is None else plain, markdown=plain is None)


def _cells(row: str) -> list[str]:
    return [html.unescape(cell.replace("<br>", "\n")) for cell in re.findall(r"<t[hd]>((?:[^<]|<br>)*+)</t[hd]>", row)]


def _numbered(key: str, count: int) -> list[str]:
    return [key] if count == 1 else [f"{key}/{number}" for number in range(count)]


def _file_of(content: bytes, name: str, run: SourceRun) -> str:
    path = run.scratch_folder() / name
    path.write_bytes(content)
    return str(path)
