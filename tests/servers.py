"""Servers for tests and benchmarks, all on loopback."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.02)
    return result


class Server:
    """A command that serves on `{port}`, in a process group of its own."""

    def __init__(self, command, folder, health="/"):
        self.port, self.folder, self.health = free_port(), folder, health
        self.command = [str(word).replace("{port}", str(self.port)) for word in command]
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None

    def start(self):
        log = self.folder / f"server-{self.port}.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, stdout=output, stderr=output, start_new_session=True
            )
        try:
            wait_for(lambda: self.process.poll() is not None or self._answers(), 240)
            assert self.process.poll() is None, log.read_text()
        except BaseException:
            self.stop()
            raise
        return self

    def _answers(self):
        try:
            with urlopen(self.url + self.health, timeout=5):
                return True
        except OSError:
            return False

    def stop(self):
        if self.process:
            try:
                os.killpg(self.process.pid, signal.SIGKILL)
            except ProcessLookupError:
                return
            finally:
                self.process.wait()
                self.process = None

    __enter__ = start

    def __exit__(self, *exception):
        self.stop()


def mlflow_server(folder):
    options = f"--backend-store-uri sqlite:///{folder}/store.db --host 127.0.0.1 --port {{port}} --workers 1".split()
    command = [sys.executable, "-m", "mlflow", "server", *options, "--artifacts-destination", folder / "artifacts"]
    return Server(command, folder, "/health")


def tensorboard_server(log_dir, load_fast="true"):
    options = ["--logdir", log_dir, "--host", "127.0.0.1", "--port", "{port}", "--load_fast", load_fast]
    return Server([sys.executable, "-m", "tensorboard.main", *options], log_dir.parent, "/data/runs")


class FaultyProxy(ThreadingHTTPServer):
    """Before a real server. `fault(path, body)` may return a status to answer with, or "drop" to lose the reply."""

    daemon_threads = True

    def __init__(self, upstream_port, port=0):
        super().__init__(("127.0.0.1", port), _Forwarder)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda path, body: None
        self.fault_headers = {}
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that was killed, or an upstream that is down, just ends the connection."""


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, body))
        fault = self.server.fault(self.path, body)
        status, reply = fault, b"made-up fault"
        if not isinstance(fault, int):
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, reply = response.status, response.read()
            upstream.close()
        if fault != "drop":
            self.send_response(status)
            for name, value in self.server.fault_headers.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *arguments):
        pass
