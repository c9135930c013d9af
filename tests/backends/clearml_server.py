"""A small imitation of ClearML's API and file servers, and reading a run back from it or from an offline session.

A real server needs Elasticsearch, MongoDB and Redis. This one shows what a client sends, not what ClearML does with it.
"""

import base64
import email
import html
import io
import json
import re
import threading
import uuid
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trackhub.testing import Point, Stored

KEY, SECRET = "made-up-access-key", "made-up-secret-key"
CLAIMS = base64.urlsafe_b64encode(b'{"api_version": "2.23", "exp": 9999999999}').decode().rstrip("=")
TOKEN = f"eyJhbGciOiJIUzI1NiJ9.{CLAIMS}.c2ln"
LOGINS = {f"Bearer {TOKEN}", f"Basic {base64.b64encode(f'{KEY}:{SECRET}'.encode()).decode()}"}
STATUSES = {"started": "in_progress", "completed": "completed", "failed": "failed", "stopped": "stopped"}
EDITABLE_BY_FORCE = ("created", "queued", "in_progress")


class Refusal(Exception):
    """HTTP 400."""


class ClearMLServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.port = self.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.projects, self.tasks, self.events, self.files = {}, {}, {}, {}
        self.complaint = lambda event: None
        """What the server has against an event."""
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, endpoint, body):
        service, action = endpoint.split(".")
        if endpoint == "events.add_batch":
            return self._add_events([json.loads(line) for line in body.splitlines()])
        request = json.loads(body or "{}")
        table = {"projects": self.projects, "tasks": self.tasks}.get(service)
        if table is None:
            return {"token": TOKEN} if endpoint == "auth.login" else {}
        if action == "get_all":
            return {service: [item for item in table.values() if _matches(item, request)]}
        if action == "create":
            if service == "projects":
                request["name"] = "/".join(part.strip() for part in request["name"].split("/") if part)
                if any(project["name"] == request["name"] for project in table.values()):
                    raise Refusal("Project with the same name already exists")
            elif len(request["name"]) < 3:
                raise Refusal("Validation error (name=String value is too short)")
            new = uuid.uuid4().hex
            output = {"destination": request.pop("output_dest", None)}
            blank = {"status": "created", "hyperparams": {}, "execution": {"artifacts": []}, "output": output}
            table[new] = {"id": new} | (blank if service == "tasks" else {}) | request
            return {"id": new}
        if (item := table.get(request.pop(service[:-1], None))) is None:
            raise Refusal(f"Invalid {service[:-1]} id")
        return {service[:-1]: item} if action == "get_by_id" else _change(item, action, request)

    def _add_events(self, events):
        errors = {}
        for event in events:
            if complaint := self.complaint(event) if event["task"] in self.tasks else "Invalid task id":
                errors[complaint] = errors.get(complaint, 0) + 1
                continue
            place = event["type"], "-".join(str(event.get(field)) for field in ("iter", "metric", "variant"))
            self.events.setdefault(event["task"], {})[object() if event["type"] == "log" else place] = event
        return {"added": len(events) - sum(errors.values()), "errors": sum(errors.values()), "errors_info": errors}

    def task_of(self, run):
        (task,) = [task for task in self.tasks.values() if f"trackhub-{run.id}" in task.get("system_tags", [])]
        return task

    def read(self, task):
        def fetch(url):
            return Path(unquote(url[7:])).read_bytes() if url.startswith("file://") else self.files[_path(url)]

        with self.lock:
            events = sorted(self.events.get(task["id"], {}).values(), key=lambda event: event.get("iter", 0))
            stored = _stored(task, events, fetch)
        statuses = {"in_progress": "running", "completed": "finished", "stopped": "killed"}
        stored.status = statuses.get(task["status"], task["status"])
        return stored


def settings(url):
    """The environment variables that point the SDK at an imitation, or at a proxy before one."""
    hosts = {f"CLEARML_{part}_HOST": url for part in ("API", "WEB", "FILES")}
    return hosts | {"CLEARML_API_ACCESS_KEY": KEY, "CLEARML_API_SECRET_KEY": SECRET}


def _matches(item, query):
    return (
        all(item.get(field) in query[field] for field in ("id", "project") if query.get(field))
        and re.search(query.get("name") or "", item["name"])
        and set(query.get("system_tags") or []) <= set(item.get("system_tags") or [])
    )


def _change(task, action, request):
    forced = request.pop("force", False)
    if action in STATUSES:
        task.update(request, status=STATUSES[action])
    elif action in ("edit", "update"):
        task.update(request)
    elif action != "ping" and task["status"] not in (EDITABLE_BY_FORCE if forced else ["created"]):
        raise Refusal("Invalid task status")
    elif action == "edit_hyper_params":
        for param in request["hyperparams"]:
            task["hyperparams"].setdefault(param["section"], {})[param["name"]] = param
    elif action == "add_or_update_artifacts":
        artifacts = [*task["execution"].get("artifacts", []), *request["artifacts"]]
        task["execution"]["artifacts"] = list({artifact["key"]: artifact for artifact in artifacts}.values())
    return {"updated": 1, "fields": {}}


def _path(url):
    return unquote(urlsplit(url).path).lstrip("/")


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), _path(self.path)
        endpoint = re.fullmatch(r"(?:v[\d.]+/)?(\w+\.\w+)", path)
        code, message, data = 200, "OK", {}
        with self.server.lock:
            if self.headers["Authorization"] not in LOGINS:
                code, message = 401, "Unauthorized"
            elif endpoint:
                try:
                    data = self.server.answer(endpoint[1], body)
                except Refusal as refusal:
                    code, message = 400, str(refusal)
            elif self.command == "POST" and not path:
                form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
                for part in form.get_payload():
                    self.server.files[part.get_filename().lstrip("/")] = part.get_payload(decode=True)
            elif path not in self.server.files:
                code, message = 404, "Not found"
            name = {"name": path, "requested_version": "2.23", "actual_version": "2.23"}
            meta = {"id": "0", "trx": "0", "endpoint": name, "result_subcode": 0, "error_stack": ""}
            reply = json.dumps({"meta": meta | {"result_code": code, "result_msg": message}, "data": data}).encode()
        reply = self.server.files.get(path, reply) if code == 200 else reply
        self.send_response(code)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = serve

    def log_message(self, *arguments):
        pass


def read_session(folder):
    """An offline session's files as they are, with nothing that an import would overwrite left out."""
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    events = [event for line in lines for event in json.loads(line)]
    return _stored(json.loads(Path(folder, "task.json").read_text()), events, lambda url: Path(url).read_bytes())


def _stored(task, events, fetch):
    stored = Stored(
        params={name: item["value"] for name, item in task.get("hyperparams", {}).get("General", {}).items()}
    )
    properties = task.get("hyperparams", {}).get("properties", {})
    stored.labels = {name: item["value"] for name, item in properties.items() if name in ("project", "group")}
    script = {"script": "entry_point", "commit": "version_num", "branch": "branch", "remote": "repository"}
    stored.source = {name: task.get("script", {}).get(field) for name, field in script.items()}
    stored.failure = task.get("status_message", "")
    stored.labels |= {"name": task.get("name"), "notes": task.get("comment"), "tags": task.get("tags")}
    for event in events:
        if event.get("iter") == -(2**31):
            stored.summary[event["variant"]] = event["value"]
        elif event.get("metric", "").startswith(":monitor:"):
            stored.system.setdefault(event["variant"], []).append(event["value"])
        elif event["type"] == "training_stats_scalar":
            chart, series = event["metric"], event["variant"]
            point = Point(event["iter"], event["value"], event["timestamp"] / 1000)
            stored.scalars.setdefault(chart if chart == series else f"{chart}/{series}", []).append(point)
        elif event["type"] == "log":
            stored.texts.append(event["msg"])
        elif event["type"] == "plot":
            (trace,) = json.loads(event["plot_str"])["data"]
            if trace["type"] == "table":
                stored.texts += [html.unescape(cell) for column in trace["cells"]["values"] for cell in column]
            else:
                stored.histograms.append(trace["y"])
        elif event["url"].endswith(".png"):
            stored.images.append(fetch(event["url"]))
        else:
            stored.files[event["key"]] = fetch(event["url"])
    for artifact in task["execution"].get("artifacts", []):
        if artifact["type"] == "archive":
            with zipfile.ZipFile(io.BytesIO(fetch(artifact["uri"]))) as archive:
                stored.files |= {f"{artifact['key']}/{name}": archive.read(name) for name in archive.namelist()}
        else:
            stored.files[f"{artifact['key']}/{Path(artifact['uri']).name}"] = fetch(artifact["uri"])
    return stored
