"""An imitation of the few calls of W&B's service that a run needs. It shows what the real SDK sends, and no more."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandBServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.bodies, self.rows, self.exit_codes = 200, [], {}, {}
        self.is_stopped = False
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
            return {"data": {"upsertBucket": {"bucket": {"id": "b", "name": name, "project": project}}}}
        if "RunResumeStatus" in query and name in self.rows:
            rows = self.rows[name]
            bucket = {
                "id": "b",
                "name": name,
                "config": "{}",
                "summaryMetrics": "{}",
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
            return {"data": {"project": {"run": run if name in self.rows else None}}}
        if "ProbeRunInput" in query:
            return {"data": {"RunType": {"fields": [{"name": "projectId"}]}}}
        if "ServerFeaturesQuery" in query:
            return {"data": {"serverInfo": {"features": []}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}}
        viewer = {"id": "u", "entity": "team", "username": "user", "name": "", "email": "", "teams": {"edges": []}}
        return {"data": {"viewer": viewer}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.bodies.append(body)
        status, message = self.server.refusal(self.path, body) or (self.server.status, None)
        failure = {"errors": [{"message": message}]} if message else {}
        reply = json.dumps(self.server.answer(self.path, json.loads(body)) if status == 200 else failure).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass
