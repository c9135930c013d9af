"""An imitation of the few calls of W&B's service that a run needs. It shows what the real SDK sends, and no more.

Files go as the SDK's process expects: to an address that the service hands out, and an artifact counts once committed.
"""

import base64
import gzip
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LIMITS = {"groupName": 128, "displayName": 128, "jobType": 64}


class WandBServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.bodies, self.rows, self.exit_codes = 200, [], {}, {}
        self.is_stopped = False
        self.files, self.committed, self.summaries, self.fields = {}, [], {}, {}
        self.pause = 0
        """Seconds for each megabyte of an upload."""
        self.refusal = lambda path, body: None
        """May return a status and a message to answer with."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            run_id = path.split("/")[-2]
            history = (request.get("files") or {}).get("wandb-history.jsonl", {})
            self.rows[run_id] += map(json.loads, history.get("content", []))
            for line in (request.get("files") or {}).get("wandb-summary.json", {}).get("content", []):
                self.summaries[run_id] = line
            if "exitcode" in request:
                self.exit_codes[run_id] = request["exitcode"]
            return {"stopped": self.is_stopped}
        query, name = request.get("query", ""), (request.get("variables") or {}).get("name")
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
        if "RunStoppedStatus" in query:
            return {"data": {"project": {"run": {"stopped": self.is_stopped}}}}
        if "rewindRun" in query:
            run = {"id": "b", "name": request["variables"]["runName"], "historyLineCount": 0, "project": project}
            return {"data": {"rewindRun": {"rewoundRun": run}}}
        if "upsertBucket" in query:
            self.rows.setdefault(name, []) if name else None
            self.fields.setdefault(name, {}).update({key: item for key, item in request["variables"].items() if item})
            return {"data": {"upsertBucket": {"bucket": {"id": "b", "name": name, "project": project}}}}
        if "RunResumeStatus" in query and name in self.rows:
            rows = self.rows[name]
            bucket = {
                "id": "b",
                "name": name,
                "config": self.fields[name].get("config", "{}"),
                "summaryMetrics": self.summaries.get(name, "{}"),
                "wandbConfig": '{"t": 1}',
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            }
            return {"data": {"model": project | {"bucket": bucket}}}
        if "query Run(" in query:
            run = {"id": "b", "name": name, "state": "finished", "projectId": "1", "config": "{}", "sweepName": None}
            run["summaryMetrics"] = self.summaries.get(name, "{}")
            return {"data": {"project": {"run": run if name in self.rows else None}}}
        if "query RunHistoryKeys" in query:
            return {"data": {"project": {"run": {"historyKeys": {"lastStep": len(self.rows[name]) - 1}}}}}
        if "query RunParquetHistory" in query:  # A run's latest rows are not yet in exported files.
            live = [{"_step": row["_step"]} for row in self.rows[request["variables"]["runName"]]]
            return {"data": {"project": {"run": {"parquetHistory": {"parquetUrls": [], "liveData": live}}}}}
        if "query HistoryPage" in query:
            page = request["variables"]
            rows = [row for row in self.rows[page["run"]] if page["minStep"] <= row["_step"] < page["maxStep"]]
            return {"data": {"project": {"run": {"history": list(map(json.dumps, rows[: page["pageSize"]]))}}}}
        if "ProbeRunInput" in query:
            return {"data": {"RunType": {"fields": [{"name": "projectId"}]}}}
        if "query InputFields" in query:  # Early SDKs ask what an artifact may have.
            return {"data": {"TypeInfo": {"inputFields": [{"name": "tags"}]}}}
        if "ServerFeaturesQuery" in query:
            return {"data": {"serverInfo": {"features": []}}}
        for mutation, reply in self._upload_replies(request.get("variables") or {}).items():
            if f"{mutation}(" in query:
                return {"data": {mutation: reply()}}
        viewer = {"id": "u", "entity": "team", "username": "user", "name": "", "email": "", "teams": {"edges": []}}
        return {"data": {"viewer": viewer, "project": None}}

    def _upload_replies(self, variables):
        given = variables.get("input", variables)

        def run_files():
            files = [{"name": name, "uploadUrl": f"{self.url}/files/{name}"} for name in variables["files"]]
            return {"runID": "b", "uploadHeaders": [], "files": files}

        def artifact():
            state = "COMMITTED" if given["digest"] in self.committed else "PENDING"
            return {"artifact": {"id": given["digest"], "state": state, "artifactSequence": {}}}

        def manifest():
            file = {"id": "f", "uploadUrl": f"{self.url}/manifests/{variables['artifactID']}", "uploadHeaders": []}
            return {"artifactManifest": {"id": "m", "file": file}}

        def place(file):
            url, headers = f"{self.url}/artifacts/{file['artifactID']}/{file['name']}", [f"Content-MD5:{file['md5']}"]
            return {"node": {"uploadUrl": url, "uploadHeaders": headers, "artifact": {"id": file["artifactID"]}}}

        def commit():
            assert f"/manifests/{variables['artifactID']}" in self.files
            self.committed.append(variables["artifactID"])
            return {"artifact": {"id": variables["artifactID"], "digest": variables["artifactID"]}}

        return {
            "createRunFiles": run_files,
            "createArtifact": artifact,
            "createArtifactManifest": manifest,
            "createArtifactFiles": lambda: {"files": {"edges": list(map(place, given["artifactFiles"]))}},
            "commitArtifact": commit,
        }

    def contents(self, part):
        """The stored files with this in their paths, those of artifacts only once committed."""
        paths = [path for path in self.files if part in path and not path.startswith("/manifests")]
        return [self.files[path] for path in paths if path.startswith("/files") or path.split("/")[2] in self.committed]


def _past_a_limit(body):
    variables = json.loads(body).get("variables") or {}
    for field, limit in LIMITS.items():
        if len(variables.get(field) or "") > limit:
            return 400, f"invalid parameters: {limit} limit exceeded for {field}"
    return None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.bodies.append(body)
        status, message = self.server.refusal(self.path, body) or _past_a_limit(body) or (self.server.status, None)
        failure = {"errors": [{"message": message}]} if message else {}
        reply = json.dumps(self.server.answer(self.path, json.loads(body)) if status == 200 else failure).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_PUT(self):
        content, size = bytearray(), int(self.headers.get("Content-Length", 0))
        while part := self.rfile.read(min(10**6, size - len(content))):
            content += part
            time.sleep(self.server.pause * len(part) / 10**6)
        status, _ = self.server.refusal(self.path, b"") or (self.server.status, None)
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        if self.headers.get("Content-MD5", digest) != digest:
            status = 400
        if status == 200:
            self.server.files[self.path] = bytes(content)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass
