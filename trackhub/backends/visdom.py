"""Visdom, over its HTTP protocol."""

import base64
import html
import json
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.names import safe_name
from trackhub.backends.visdom_http import Connection, settled_address
from trackhub.journal.records import Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.notices import WarnOnce

LONGEST_ENV = 200
REPLACE_RATIO = 100


class VisdomBackend(Backend):
    """Each run has its own panes, and by default its own environment.

    `num_workers`, `raise_exceptions` and the options after `password` are taken so that calls written for Visdom's
    client work. They have no effect on delivery.
    """

    batch_points = 100_000

    def __init__(
        self,
        server: str | None = None,
        port: int | str | None = None,
        num_workers: int = 1,
        raise_exceptions: bool = True,
        *,
        env: str | None = None,
        base_url: str | None = None,
        username: str | None = None,
        password: str | None = None,
        use_incoming_socket: bool = False,
        use_polling: bool = False,
        ipv6: bool = True,
    ) -> None:
        self._connection = Connection(self.location, username, password)
        self._client_options = {"use_incoming_socket": use_incoming_socket, "use_polling": use_polling}
        self._sdk: Sdk | None = None
        self._warn = WarnOnce()

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        env = options.get("env")
        # The server makes a file name of it.
        if env is not None and not (isinstance(env, str) and env.isprintable() and len(env.encode()) <= LONGEST_ENV):
            raise ValueError(f"env must be printable text of at most {LONGEST_ENV} bytes")
        return settled_address(options) | {"env": env or None}

    def native(self) -> Any:
        return self._sdk

    def open(self, run: RunInfo) -> None:
        name = safe_name(run.name, r"[^A-Za-z0-9_.-]", 100)
        own_env = name if name.endswith(run.id[:8]) else f"{name}-{run.id[:8]}"
        self._run, self._env = run, self.location["env"] or run.state.setdefault("env", own_env)
        # What each pane is known to hold. A write takes its entry out first, so after a failure the pane is read.
        self._last_steps: dict[str, float] = {}
        self._lengths: dict[str, int] = {}
        try:
            run.from_start = run.from_start or not self._read(self._pane("run", "run"))
            self._show_status("running")
        except FileNotFoundError as error:
            raise ValueError(f"there is no Visdom server at this address and base_url ({error})") from None
        self._sdk = self._sdk or Sdk(self._connection, self._env, self._client_options)

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for record in batch:
            for key, value in record.values.items():
                curves[key][record.step] = value
        for key, points in curves.items():
            if not all(map(math.isfinite, points.values())):
                self._warn(f"Visdom cannot show the NaN or infinity in {key!r}, so the curve has a gap there", key)
            self._extend_curve(key, points)

    def _extend_curve(self, key: str, points: dict[int, float]) -> None:
        pane, steps, values = self._pane("scalars", key), list(points), list(points.values())
        follows = _rises([self._last_steps.pop(pane, math.inf), *steps])
        # Visdom 0.2 is far slower to append to a curve than to replace it, so a large share of new points replaces.
        append = follows and len(steps) * REPLACE_RATIO < self._lengths[pane]
        if not append and (content := self._read(pane)):
            held = content["data"][0]
            steps, values = held["x"] + steps, held["y"] + values
        if not _rises(steps):
            merged = dict(zip(steps, values, strict=True))
            steps = sorted(merged)
            values = [merged[step] for step in steps]
        name = html.escape(key)
        mode = "lines" if append or len(steps) > REPLACE_RATIO else "lines+markers"  # A lone point draws no line.
        trace = {"type": "scatter", "mode": mode, "name": name, "x": steps, "y": values}
        self._write(pane, key, trace, append=append, name=name, layout=_layout("step"))
        self._last_steps[pane], self._lengths[pane] = steps[-1], len(steps) + (self._lengths[pane] if append else 0)

    def write_params(self, params: Params) -> None:
        shown = {row["name"]: row["value"] for row in self._read(self._pane("run", "params")) or []}
        for key, value in params.values.items():
            shown[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        self._show_table("params", shown)

    def write_text(self, text: Text) -> None:
        entry = f"<b>step {text.step}</b><pre>{html.escape(text.text, quote=False)}</pre>"
        self._add_entry("text", text, entry)

    def write_image(self, image: Image) -> None:
        source = f"data:image/png;base64,{base64.b64encode(Path(image.path).read_bytes()).decode()}"
        self._add_entry("image_history", image, {"src": source, "caption": f"step {image.step}"})

    def _add_entry(self, kind: str, record: Text | Image, entry: object) -> None:
        pane = self._pane(kind, record.key)
        follows = self._last_steps.pop(pane, math.inf) < record.step
        held = None if follows else self._read(pane)
        if held and entry in held:
            self._unsaved = True
            return
        self._write(pane, record.key, {"type": kind, "content": entry}, append=follows or bool(held))
        self._last_steps[pane] = record.step

    def write_histogram(self, histogram: Histogram) -> None:
        centres = [left / 2 + right / 2 for left, right in pairwise(histogram.edges)]
        title = f"{histogram.key} (step {histogram.step})"
        bars = {"type": "bar", "x": centres, "y": histogram.counts}
        # A save rewrites the whole environment, too much for each layer's histogram, which the next one replaces.
        unsaved = self._unsaved
        self._write(self._pane("histogram", histogram.key), title, bars, layout=_layout("value"))
        self._unsaved = unsaved

    def flush(self) -> None:
        if self._unsaved:
            if not self._connection.ask("save", data=[self._env]):
                raise OSError(f"Visdom has lost the environment {self._env!r}")
            self._unsaved = False

    def close(self, status: Status) -> None:
        self._show_status(status)
        self.flush()

    def _show_status(self, status: Status) -> None:
        self._show_table("run", {"name": self._run.name, "id": self._run.id, "status": status})

    def _show_table(self, title: str, values: Mapping[str, str]) -> None:
        rows = [{"type": "text", "name": name, "value": value} for name, value in values.items()]
        self._write(self._pane("run", title), title, {"type": "properties", "content": rows})

    def _pane(self, kind: str, key: str) -> str:
        return f"{self._run.id}-{kind}-{safe_name(key, r'[^A-Za-z0-9_-]', 100)}"

    def _read(self, pane: str) -> Any:
        exists = self._connection.ask("win_exists", eid=self._env, win=pane)
        return self._connection.ask("win_data", eid=self._env, win=pane)["content"] if exists else None

    def _write(self, pane: str, title: str, data: Mapping[str, Any], *, append: bool = False, **fields: Any) -> None:
        self._unsaved = True
        body = {"eid": self._env, "win": pane, "data": [data], "opts": {"title": title}, "append": append, **fields}
        reply = self._connection.post("update" if append else "events", **body)
        if reply != pane.encode():  # Visdom's own complaints come with status 200.
            raise OSError(f"Visdom did not take {title!r}: {reply[:100]!r}")


class Sdk:
    """What `VisdomLogger` offers of Visdom's own client, which delivery does not need."""

    def __init__(self, connection: Connection, env: str, options: Mapping[str, Any]) -> None:
        self.env, self._connection, self._options = env, connection, options

    @cached_property
    def vis(self) -> Any:
        """A `visdom.Visdom` on the run's environment."""
        try:
            from visdom import Visdom
        except ImportError as error:
            raise ModuleNotFoundError("`vis` is Visdom's own client: pip install visdom") from error
        link = self._connection
        login: dict[str, Any] = {"username": link.username, "password": link.password} if link.password else {}
        address = {"port": link.port, "base_url": link.base_url or "/", "env": self.env}
        return Visdom(link.server, **address, **login, **self._options, raise_exceptions=False)


def _rises(steps: Sequence[float]) -> bool:
    return all(map(operator.lt, steps, steps[1:]))


def _layout(x_title: str) -> dict[str, Any]:
    return {"showlegend": False, "margin": {"l": 60, "r": 20, "t": 20, "b": 50}, "xaxis": {"title": {"text": x_title}}}
