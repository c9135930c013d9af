"""What each adapter says that a failure means, and how it reads paths and lists."""

import base64
import os
import socket
from email.utils import formatdate
from pathlib import Path

import pytest

from tests.backends.clearml_server import ClearMLServer, settings
from tests.backends.polyaxon_server import PolyaxonImitation
from tests.backends.visdom_server import visdom_server
from tests.backends.wandb_server import WandBServer
from tests.servers import FaultyProxy, free_port
from trackhub import Histogram, Image, Params, RunInfo, Scalars
from trackhub.backends.discovery import BACKENDS, registered_name
from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import parse_retry_after, rejecting
from trackhub.backends.mlflow.uris import absolute_uri
from trackhub.backends.options import tag_list
from trackhub.delivery.failures import Cause, cause_of, requested_pause

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
BUILT_IN = ["tensorboard", "mlflow", "wandb", "clearml", "neptune", "visdom", "polyaxon"]
POINT = [Scalars(1.0, 1, {"loss": 1.0})]


def opened(name, **options):
    backend = BACKENDS.named(name)(**options)
    with backend._around_call(opening=True):
        backend.open(RunInfo(os.urandom(16).hex(), "run", 1.0, Path("run", name).absolute()))
    return backend


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


def write_error(write, record):
    with pytest.raises(Exception) as caught, write.__self__._around_call():
        write(record)
    return caught.value


def over_http(name, url, monkeypatch):
    if name == "clearml":
        for variable, value in settings(url).items():
            monkeypatch.setenv(variable, value)
    options = {"mlflow": {"tracking_uri": url}, "visdom": {"server": url}, "polyaxon": {"host": url, "project": "demo"}}
    return opened(name, **options.get(name, {}))


@pytest.fixture
def port(name, request, tmp_path):
    if name == "mlflow":
        yield request.getfixturevalue("mlflow_server").port
        return
    servers = {"clearml": lambda folder: ClearMLServer(), "visdom": visdom_server, "polyaxon": PolyaxonImitation}
    with servers[name](tmp_path / "server") as server:
        yield server.server_port if name == "polyaxon" else server.port


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_adapter_is_known_by_its_name(name):
    kind = BACKENDS.named(name)
    assert registered_name(kind) == name


@pytest.mark.parametrize("name", ["mlflow", "clearml", "visdom", "polyaxon"])
def test_what_a_servers_answers_mean(name, port, monkeypatch):
    assert cause_of(error_of(over_http, name, f"http://127.0.0.1:{free_port()}", monkeypatch)) is Cause.UNAVAILABLE
    meanings = {401: Cause.REFUSED, 403: Cause.REFUSED, 413: Cause.REJECTED, 500: Cause.UNKNOWN, "drop": Cause.UNKNOWN}
    meanings |= dict.fromkeys([429, 502, 503, 504], Cause.UNAVAILABLE)
    with FaultyProxy(port) as proxy:
        proxy.fault = lambda path, body: 503
        assert cause_of(error_of(over_http, name, proxy.url, monkeypatch)) is Cause.UNAVAILABLE
        proxy.fault = lambda path, body: None
        backend = over_http(name, proxy.url, monkeypatch)
        proxy.fault_headers = {"Retry-After": "7"}
        for fault, meaning in meanings.items():
            proxy.fault = lambda path, body, fault=fault: fault
            for write, record in [(backend.write_params, Params(1.0, {"lr": 1})), (backend.write_scalars, POINT)]:
                error = write_error(write, record)
                assert cause_of(error) is meaning, fault
            if meaning is Cause.UNAVAILABLE:
                assert requested_pause(error) == 7


def test_what_wandbs_answers_at_the_start_mean(monkeypatch):
    with WandBServer() as server:
        for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40}.items():
            monkeypatch.setenv(name, value)
        for status, meaning in [(401, RefusedError), (503, UnavailableError)]:
            server.status = status
            with pytest.raises(meaning):
                opened("wandb", settings={"init_timeout": 3})


def test_what_the_errors_of_neptunes_client_mean(monkeypatch):
    from neptune.common import exceptions
    from neptune.internal.backends.neptune_backend_mock import NeptuneBackendMock

    class Server(NeptuneBackendMock):
        error = None

        def execute_operations(self, *args, **kwargs):
            if self.error:
                raise self.error
            return super().execute_operations(*args, **kwargs)

    server = Server()
    monkeypatch.setattr("neptune.metadata_containers.metadata_container.get_backend", lambda **options: server)
    token = base64.b64encode(b'{"api_address": "http://127.0.0.1:9"}').decode()
    backend = opened("neptune", api_token=token, project="team/demo", mode="sync")
    outage = exceptions.NeptuneConnectionLostException(ConnectionRefusedError())
    outage.__cause__ = outage.cause
    for error, meaning in [
        (exceptions.ClientHttpError(400, "made-up"), Cause.REJECTED),
        (exceptions.Unauthorized(), Cause.REFUSED),
        (exceptions.InternalServerError("made-up"), Cause.UNKNOWN),
        (outage, Cause.UNAVAILABLE),
    ]:
        server.error = error
        assert cause_of(write_error(backend.write_scalars, POINT)) is meaning
    server.error = None
    backend.close("finished")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": " 120 "}, 120),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": formatdate(1030, usegmt=True), "Date": formatdate(1000, usegmt=True)}, 30),
        ({"Retry-After": formatdate(1000, usegmt=True)}, 0),
        *[({"Retry-After": text}, None) for text in ("soon", "-5", "nan", "", "Sun, 06 Nov 99999 08:49:37 GMT")],
    ],
)
def test_parse_retry_after(headers, seconds):
    assert parse_retry_after(headers) == seconds


def test_a_bug_stays_a_bug_and_a_garbled_reply_is_no_rejection():
    errors = [KeyError(), ValueError(), RuntimeError(), socket.gaierror(), error_of(b"\xff".decode)]
    assert list(map(cause_of, errors)) == [Cause.BUG, Cause.INVALID, Cause.UNKNOWN, Cause.UNAVAILABLE, Cause.UNKNOWN]
    with pytest.raises(UnicodeDecodeError), rejecting("tracker"):
        b"\xff".decode()


def test_what_an_sdk_rejects_by_its_own_exception_is_a_rejection(mlflow_server):
    Path("image.png").write_text("damaged")
    damaged = Image(1.0, "sample", 1, "image.png", 1, 1)
    with pytest.raises(RejectedError):
        opened("tensorboard").write_params(Params(1.0, {"huge": 10**400}))
    mlflow = opened("mlflow", tracking_uri=mlflow_server.url)
    with pytest.raises(RejectedError):
        mlflow.write_image(damaged)
    with pytest.raises(RejectedError), mlflow._around_call():
        mlflow.write_scalars([Scalars(1.0, 1, {"not@allowed": 1.0})])
    wandb = opened("wandb", tags="first, second")
    assert wandb.native().tags == ("first", "second")
    with pytest.raises(RejectedError, match="512"):
        wandb.write_histogram(Histogram(1.0, "weights", 1, list(range(601)), [1] * 600, 0, 0))
    with pytest.raises(RejectedError):
        wandb.write_image(damaged)
    wandb.close("finished")


@pytest.mark.parametrize(
    ("name", "option", "others"),
    [("tensorboard", "log_dir", {}), ("wandb", "dir", {}), ("polyaxon", "artifacts_path", {"is_offline": True})],
)
def test_a_folder_is_settled_when_it_is_given(name, option, others, tmp_path, monkeypatch):
    kind = BACKENDS.named(name)
    with pytest.raises(ValueError, match=f"{option} must be a local path"):
        kind(**{option: "s3://bucket/runs"}, **others)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    backends = [kind(**{option: folder}, **others) for folder in ("relative", "~/mine")]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for backend in backends:
        backend.open(RunInfo(os.urandom(16).hex(), "run", 1.0, tmp_path / "run" / name))
        backend.close("finished")
    assert os.listdir(tmp_path / "relative") and os.listdir(tmp_path / "home" / "mine") and not os.listdir()


def test_locations_keep_the_spelling_that_stored_cursors_are_named_by(tmp_path):
    def location(name, option, value):
        return BACKENDS.named(name).locate({option: value, "mode": "offline"})[option]

    assert location("tensorboard", "log_dir", "a/../tb/") == location("wandb", "dir", "./tb") == f"{tmp_path}/tb"
    assert location("mlflow", "tracking_uri", "sqlite:///a/../m.db") == f"sqlite:///{tmp_path}/m.db"
    assert location("mlflow", "tracking_uri", "./mlruns/") == "./mlruns"


def test_a_local_tracking_uri_means_the_same_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert absolute_uri("sqlite:///~/m.db") == f"sqlite:///{tmp_path}/m.db"
    assert absolute_uri("~/mlruns") == absolute_uri("./mlruns") == f"{tmp_path}/mlruns"
    assert absolute_uri("file:mlruns") == (tmp_path / "mlruns").as_uri()
    assert absolute_uri("databricks") == "databricks"
    with pytest.raises(ValueError, match="tracking_uri must be a local path"):
        absolute_uri("sqlite:///s3://bucket/m.db")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("uri", ["store", "file:store"])
def test_a_relative_file_store_stays_where_it_was_given(uri, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    backend = BACKENDS.named("mlflow")(uri)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with backend._around_call():
        backend.open(RunInfo("a" * 32, "run", 1.0, tmp_path / "run"))
        backend.write_scalars(POINT)
    assert list(tmp_path.glob("store/0/*/metrics/loss")) and not os.listdir()


def test_a_disk_error_names_the_path_the_cause_and_the_option():
    Path("file").touch()
    with pytest.raises(OSError, match=r"file/\w+ cannot be written \(Not a directory\).*artifacts_path"):
        opened("polyaxon", is_offline=True, artifacts_path="file")
    with pytest.raises(OSError, match=r"file/a/m\.db cannot be written \(Not a directory\).*tracking_uri"):
        opened("mlflow", tracking_uri="sqlite:///file/a/m.db")
    with pytest.raises(OSError, match=r"cannot be written \(File name too long\).*log_dir"):
        opened("tensorboard", log_dir="x" * 300)


def test_text_for_a_list_a_number_or_a_switch_is_understood_or_refused_by_name():
    assert (tag_list("a,b"), tag_list("a, b,", ","), tag_list((1, "b"))) == (["a,b"], ["a", "b"], ["1", "b"])
    assert "is_offline" not in BACKENDS.named("polyaxon").locate({"is_offline": "False"})
    assert BACKENDS.named("visdom").locate({"port": " 8098"})["port"] == 8098
    for name, options in [("mlflow", {"tags": "a"}), ("wandb", {"tags": 5}), ("visdom", {"port": [80]})]:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
            BACKENDS.named(name)(**options)
