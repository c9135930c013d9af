"""Visdom, over its HTTP protocol."""

import base64
import html
import json
import math
import mimetypes
import operator
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.errors import RejectedError
from trackhub.backends.files import ending_facts, histogram_bars, iso_time, source_facts, table_html
from trackhub.backends.names import safe_name
from trackhub.backends.visdom.connection import Connection, settled_address
from trackhub.journal.records import (
    Audio,
    Histogram,
    Image,
    Labels,
    Params,
    Provenance,
    Scalars,
    Status,
    Table,
    Text,
    Video,
)

LONGEST_ENV = 200
LONGEST_NAME = 100
# Visdom 0.2 is far slower to append to a curve than to replace it, so only a curve this many times longer than its new
# points is appended to.
REPLACE_RATIO = 100
MAX_MARKED_POINTS = 100  # A short curve gets markers, since a lone point draws no line.
UNKNOWN_STEP = math.inf  # No step follows it, so the pane is read before it is written.
INSTALL_ON_3_11 = "pip install 'setuptools<81' wheel && pip install --no-build-isolation visdom"


class VisdomBackend(Backend):
    """Delivers to a Visdom server. Each run has its own panes, and by default its own environment.

    `num_workers`, `raise_exceptions` and the options after `password` are taken so that calls written for Visdom's
    client work. They have no effect on delivery.
    """

    address_options = ("server", "port", "base_url")
    batch_points = 100_000
    keeps_files = False
    largest_value = sys.float_info.max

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
        self._client: UsersClient | None = None
        self._unsaved = False

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        env = options.get("env")
        if env is not None and not _is_valid_env(env):
            raise ValueError(f"env must be printable text of at most {LONGEST_ENV} bytes")
        return settled_address(options) | {"env": env or None}

    def native(self) -> Any:
        return self._client

    def has_run(self, run: RunInfo) -> bool:
        self._place(run)
        return bool(self._read(self._pane("run", "run")))

    def _place(self, run: RunInfo) -> None:
        self._run = run
        self._env = self.location["env"] or run.state.setdefault("env", _env_for(run))

    def open(self, run: RunInfo) -> None:
        self._place(run)
        # What each pane is known to hold. A write takes its entry out first, so after a failure the pane is read.
        self._last_steps: dict[str, float] = {}
        self._lengths: dict[str, int] = {}
        try:
            if not run.from_start and not self.has_run(run):
                run.from_start = True
            self._show_status("running")
        except FileNotFoundError as error:
            raise RejectedError(f"there is no Visdom server at this address and base_url ({error})") from None
        connection = self._connection
        run.url = f"{connection.server}:{connection.port}{connection.base_url}/env/{quote(self._env, safe='')}"
        if self._client is None or self._client.env != self._env:
            self._client = UsersClient(self._connection, self._env, self._client_options)

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
        for record in batch:
            for key, value in record.values.items():
                curves[key][record.step] = value
        for key, points in curves.items():
            self._extend_curve(key, points)

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> None:
        for key, first_step in first_steps.items():
            pane = self._pane("scalars", key)
            self._last_steps.pop(pane, None)
            if kept := {step: value for step, value in self._stored_points(pane).items() if step < first_step}:
                self._draw(key, kept, append=False)
            else:
                self._close_pane(pane)

    def take_back_media(self, first_steps: Mapping[str, int]) -> Mapping[str, int]:
        for key in first_steps:
            for kind in ("text", "image_history", "histogram"):
                self._close_pane(self._pane(kind, key))
        return dict.fromkeys(first_steps, -sys.maxsize)  # A pane may hold only the latest, so it is filled anew.

    def _close_pane(self, pane: str) -> None:
        self._last_steps.pop(pane, None)
        self._unsaved = True
        if self._connection.ask("win_exists", eid=self._env, win=pane):
            self._connection.post("close", eid=self._env, win=pane)

    def _extend_curve(self, key: str, points: dict[int, float]) -> None:
        """Append the points to a long curve that they follow; otherwise merge them in, and replace the curve."""
        pane = self._pane("scalars", key)
        last_step = self._last_steps.pop(pane, UNKNOWN_STEP)
        follows = _rises([last_step, *points])
        append = follows and len(points) * REPLACE_RATIO < self._lengths[pane]
        if not append:
            points = dict(sorted((self._stored_points(pane) | points).items()))
        self._draw(key, points, append=append)

    def _draw(self, key: str, points: dict[int, float], *, append: bool) -> None:
        pane, steps = self._pane("scalars", key), list(points)
        name = html.escape(key)
        mode = "lines" if append or len(steps) > MAX_MARKED_POINTS else "lines+markers"
        trace = {"type": "scatter", "mode": mode, "name": name, "x": steps, "y": list(points.values())}
        self._write(pane, key, trace, append=append, name=name, layout=_layout("step"))
        self._last_steps[pane] = steps[-1]
        earlier_length = self._lengths[pane] if append else 0
        self._lengths[pane] = earlier_length + len(steps)

    def _stored_points(self, pane: str) -> dict[int, float]:
        """Return the values by step that the server has of a curve."""
        content = self._read(pane)
        if not content:
            return {}
        trace = content["data"][0]
        return dict(zip(trace["x"], trace["y"], strict=True))

    def write_params(self, params: Params) -> None:
        shown = {row["name"]: row["value"] for row in self._read(self._pane("run", "params")) or []}
        for key, value in params.values.items():
            shown[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        self._show_table("params", shown)

    def write_provenance(self, provenance: Provenance) -> None:
        self._run.state["source"] = json.dumps(source_facts(provenance))
        self._show_status("running")

    def write_labels(self, labels: Labels) -> None:
        self._run.labels = labels
        self._show_status("running")

    def write_text(self, text: Text) -> None:
        entry = f"<b>step {text.step}</b><pre>{html.escape(text.text, quote=False)}</pre>"
        self._add_entry("text", text, entry)

    def write_image(self, image: Image) -> None:
        self._add_entry("image_history", image, {"src": _data_url(image.path), "caption": f"step {image.step}"})

    def write_table(self, table: Table) -> None:
        self._add_entry("text", table, f"<b>step {table.step}</b>{table_html(table)}")

    def write_audio(self, audio: Audio) -> None:
        self._add_player("audio", audio)

    def write_video(self, video: Video) -> None:
        self._add_player("video", video)

    def _add_player(self, element: str, record: Audio | Video) -> None:
        player = f'<{element} controls src="{_data_url(record.path)}"></{element}>'
        if record.path.lower().endswith(".gif"):  # A browser plays it only as an image.
            player = f'<img src="{_data_url(record.path)}">'
        self._add_entry("text", record, f"<b>step {record.step}</b><div>{player}</div>")

    def _add_entry(self, kind: str, record: Text | Image | Table | Audio | Video, entry: object) -> None:
        """Add a text, an image or a player to its pane, unless an earlier attempt has done so."""
        pane = self._pane(kind, record.key)
        follows = self._last_steps.pop(pane, UNKNOWN_STEP) < record.step
        held = None if follows else self._read(pane)
        if held and entry in held:
            self._unsaved = True
            return
        self._write(pane, record.key, {"type": kind, "content": entry}, append=follows or bool(held))
        self._last_steps[pane] = record.step

    def write_histogram(self, histogram: Histogram) -> None:
        title = f"{histogram.key} (step {histogram.step})"
        # A save rewrites the whole environment, too much for each layer's histogram, which the next one replaces.
        unsaved = self._unsaved
        self._write(self._pane("histogram", histogram.key), title, histogram_bars(histogram), layout=_layout("value"))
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
        run = self._run
        shown = {"name": run.name, "id": run.id, "status": status, "started": iso_time(run.start_time)}
        if labels := run.labels:
            shown |= {"name": labels.name, "project": labels.project or "", "group": labels.group or ""}
            shown |= {"tags": ", ".join(labels.tags), "notes": labels.notes or ""}
        shown |= ending_facts(run) | json.loads(run.state.get("source", "{}"))
        self._show_table("run", {name: text for name, text in shown.items() if text})

    def _show_table(self, title: str, values: Mapping[str, str]) -> None:
        rows = [{"type": "text", "name": name, "value": value} for name, value in values.items()]
        self._write(self._pane("run", title), title, {"type": "properties", "content": rows})

    def _pane(self, kind: str, key: str) -> str:
        """Return the id of this run's pane for a key."""
        return f"{self._run.id}-{kind}-{safe_name(key, r'[^A-Za-z0-9_-]', LONGEST_NAME)}"

    def _read(self, pane: str) -> Any:
        """Return a pane's content, or None if the server has no such pane."""
        if not self._connection.ask("win_exists", eid=self._env, win=pane):
            return None
        return self._connection.ask("win_data", eid=self._env, win=pane)["content"]

    def _write(self, pane: str, title: str, data: Mapping[str, Any], *, append: bool = False, **fields: Any) -> None:
        self._unsaved = True
        body = {"eid": self._env, "win": pane, "data": [data], "opts": {"title": title}, "append": append, **fields}
        reply = self._connection.post("update" if append else "events", **body)
        if reply != pane.encode():  # Visdom's own complaints come with status 200.
            raise OSError(f"Visdom did not take {title!r}: {reply[:100]!r}")


class UsersClient:
    """What `VisdomLogger` offers of Visdom's own client, which delivery does not need."""

    def __init__(self, connection: Connection, env: str, options: Mapping[str, Any]) -> None:
        self.env = env
        self._connection = connection
        self._options = options

    @cached_property
    def vis(self) -> Any:
        """A `visdom.Visdom` on the run's environment."""
        try:
            from visdom import Visdom
        except ImportError as error:
            install = "pip install visdom" if sys.version_info >= (3, 12) else INSTALL_ON_3_11
            raise ModuleNotFoundError(f"`vis` is Visdom's own client: {install}") from error
        connection = self._connection
        login: dict[str, Any] = (
            {"username": connection.username, "password": connection.password} if connection.password else {}
        )
        address = {"port": connection.port, "base_url": connection.base_url or "/", "env": self.env}
        return Visdom(connection.server, **address, **login, **self._options, raise_exceptions=False)


def _data_url(path: str) -> str:
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def _is_valid_env(env: object) -> bool:
    """Return whether the server can make a file name of this."""
    return isinstance(env, str) and env.isprintable() and len(env.encode()) <= LONGEST_ENV


def _env_for(run: RunInfo) -> str:
    """Return the name of a run's own environment, which ends in the start of its id."""
    name = safe_name(run.name, r"[^A-Za-z0-9_.-]", LONGEST_NAME)
    short_id = run.id[:8]
    return name if name.endswith(short_id) else f"{name}-{short_id}"


def _rises(steps: Sequence[float]) -> bool:
    return all(map(operator.lt, steps, steps[1:]))


def _layout(x_title: str) -> dict[str, Any]:
    return {"showlegend": False, "margin": {"l": 60, "r": 20, "t": 20, "b": 50}, "xaxis": {"title": {"text": x_title}}}
