"""As much of Polyaxon's API as the adapter uses, to put faults before. The real server is too large for the tests."""

import email
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit


class PolyaxonImitation(HTTPServer):
    """Has the one project `default/demo`. Files land in `folder`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.runs = folder, {}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        uuid, _, action = url.path.partition("/default/demo/runs/")[2].partition("/")
        is_row = action == "" and body
        if is_row and not re.fullmatch(r"[-a-zA-Z0-9_]{1,128}", json.loads(body).get("name", "unchanged")):
            self.send_response(400)
            self.end_headers()
            return
        if uuid == "sync":
            run = json.loads(body)
            reply = self.server.runs[run["uuid"]] = run
        elif (run := self.server.runs.get(uuid)) is None:
            reply = None
        elif action == "artifact":
            reply = self.transfer(parse_qs(url.query), body)
        else:
            reply = self.change(run, action, json.loads(body or "{}"))
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(404 if reply is None else 200)
        self.end_headers()
        self.wfile.write(content)

    def change(self, run, action, body):
        if action == "statuses" and (body.get("force") or run["status"] in ("created", "running")):
            run["status"] = body["condition"]["type"]
        for field in body.keys() & {"inputs", "outputs", "meta_info"}:
            run[field] = (run.get(field, {}) if body.get("merge") else {}) | body[field]
        run.update({field: body[field] for field in body.keys() & {"name", "description", "tags"}})
        return {} if action else run

    def transfer(self, query, body):
        if self.command == "GET":
            file = self.server.folder / query["path"][0]
            return file.read_bytes() if file.exists() else None
        message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
        upload, options = message.get_payload()
        folder = self.server.folder / json.loads(options.get_payload())["path"]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / upload.get_filename().rpartition("/")[2]).write_bytes(upload.get_payload(decode=True))
        return {}

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *arguments):
        pass
