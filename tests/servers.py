"""Servers for tests and benchmarks, all on loopback."""

import http.client
import os
import shutil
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


S3_KEYS = {"AWS_ACCESS_KEY_ID": "made-up-id", "AWS_SECRET_ACCESS_KEY": "made-up-secret-5678", "AWS_REGION": "us-east-1"}


def weed():
    """SeaweedFS's program, which `.ci/run` puts beside the environment's own."""
    return shutil.which("weed", path=os.pathsep.join([f"{sys.prefix}/seaweedfs/bin", os.environ["PATH"]]))


class S3Server(Server):
    """A real SeaweedFS, with the empty bucket `lab`. It accepts `S3_KEYS` alone."""

    def __init__(self, folder):
        parts = ("master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc")
        ports = [f"-{name}={free_port()}" for name in (*parts, "s3.port.grpc")]
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port={port}", "-s3.port.iceberg=0"]
        sizes = ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-master.telemetry=false"]
        keys = [f"{name}={value}" for name, value in S3_KEYS.items()]
        super().__init__(["env", *keys, weed(), "server", f"-dir={folder}", *ports, *options, *sizes], folder)
        self.environment = S3_KEYS | {"AWS_ENDPOINT_URL": self.url}

    def _answers(self):
        import s3fs

        keys = {"key": S3_KEYS["AWS_ACCESS_KEY_ID"], "secret": S3_KEYS["AWS_SECRET_ACCESS_KEY"]}
        self.store = s3fs.S3FileSystem(endpoint_url=self.url, use_listings_cache=False, **keys)
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            self.store.makedirs("lab", exist_ok=True)
            for name in ("first", "second"):  # A new server holds the second write for up to 15 s.
                self.store.pipe_file(f"lab/ready/{name}", b"?")
        except OSError:
            return False
        return True


class FaultyProxy(ThreadingHTTPServer):
    """Before a real server. `fault(path, body)` may return a status to answer with, or "drop" to lose the reply."""

    daemon_threads = True

    def __init__(self, upstream_port, port=0):
        super().__init__(("127.0.0.1", port), _Forwarder)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda path, body: None
        self.fault_headers = {}
        self.changed_statuses = {}
        self.requests = []
        self.exchanges = []
        """The method, the path, and the bytes sent and received, of each request that was passed on."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that was killed, or an upstream that is down, just ends the connection."""


_PASSED_HEADERS = ("Content-Length", "Content-Range", "ETag", "Last-Modified")


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        if self.headers.get("Expect", "").lower() == "100-continue":
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, body))
        fault = self.server.fault(self.path, body)
        status, reply = fault, b"made-up fault"
        headers = {"Content-Length": len(reply)}
        if not isinstance(fault, int):
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, reply = response.status, response.read()
            if status in self.server.changed_statuses:
                status, reply = self.server.changed_statuses[status], b""
                del response.headers["Content-Length"]
            upstream.close()
            headers = {"Content-Length": len(reply)}
            headers |= {name: response.headers[name] for name in _PASSED_HEADERS if name in response.headers}
            self.server.exchanges.append((self.command, self.path, len(body), len(reply)))
        if fault != "drop":
            self.send_response(status)
            for name, value in (headers | self.server.fault_headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *arguments):
        pass
