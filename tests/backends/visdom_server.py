"""A real Visdom server on loopback, and reading a run back from it."""

import base64
import html
import json
import re
import sys
from urllib.request import urlopen

from tests.backends.readers import cells_in
from tests.servers import Server
from trackhub.testing import Point, Stored

# `python -m visdom.server` would first download the page's scripts.
START = "from visdom.server.run_server import main; main()"


def visdom_server(folder, *flags, login=None, base_url="", python=sys.executable):
    """`login` is a user's name and password. The server keeps its cookie secret in the home folder."""
    (folder / ".visdom").mkdir(parents=True, exist_ok=True)
    variables = [f"HOME={folder}"]
    if login:
        variables += ["VISDOM_USE_ENV_CREDENTIALS=1", "VISDOM_COOKIE=made-up"]
        variables += [f"VISDOM_USERNAME={login[0]}", f"VISDOM_PASSWORD={login[1]}"]
    flags = [*flags, *["-enable_login"] * bool(login), *["-base_url", base_url] * bool(base_url)]
    options = ["-port", "{port}", "-bind_local", "-env_path", folder / ".visdom", "-logging_level", "WARNING"]
    return Server(["env", *variables, python, "-c", START, *options, *flags], folder, f"{base_url}/static/js/main.js")


def ask(url, path, **body):
    def refuse(constant):
        raise AssertionError(f"a browser cannot parse {constant}")

    with urlopen(f"{url}/{path}", json.dumps(body).encode(), timeout=120) as response:
        return json.load(response, parse_constant=refuse)


def panes_of(url, run):
    """The run's one environment, and its panes there."""
    envs = {env: ask(url, "win_data", eid=env, win=None) for env in ask(url, "env_state")}
    found = {env: [pane for name, pane in panes.items() if name.startswith(run.id)] for env, panes in envs.items()}
    ((env, panes),) = [item for item in found.items() if item[1]]
    return env, panes


def read_visdom(url, run):
    return stored_in(panes_of(url, run)[1])


def stored_in(panes):
    stored = Stored()
    for pane in panes:
        content = pane["content"]
        if pane["type"] == "properties":
            table = {row["name"]: row["value"] for row in content}
            if pane["title"] == "params":
                stored.params = table
            else:
                stored.status, stored.failure, stored.source = table["status"], table.get("failure", ""), table
                stored.labels = {label: table.get(label) for label in ("name", "project", "group", "notes")}
                stored.labels["tags"] = table["tags"].split(", ") if "tags" in table else []
        elif pane["type"] == "text":
            stored.texts += map(html.unescape, re.findall(r"<pre>([^<]*)</pre>", content))
            stored.texts += map(cells_in, re.findall(r"<table>.*?</table>", content))
            for number, encoded in enumerate(re.findall(r' src="data:(?:audio|video|image)/[^,]*,([^"]*)"', content)):
                stored.files[f"{pane['title']}/{number}"] = base64.b64decode(encoded)
        elif pane["type"] == "image_history":
            stored.images += [base64.b64decode(image["src"].partition(",")[2]) for image in content]
        else:
            (trace,) = content["data"]
            if trace["type"] == "bar":
                stored.histograms.append(trace["y"])
            else:
                points = zip(trace["x"], trace["y"], strict=True)
                stored.scalars[pane["title"]] = [Point(step, value) for step, value in points if value is not None]
    return stored
