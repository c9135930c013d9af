import json
import math
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.backends.over_http import TRAINED, OverHttp, curve, line, log_line, train
from tests.backends.visdom_server import ask, panes_of, read_visdom, stored_in, visdom_server
from tests.helpers import everything_in
from tests.servers import FaultyProxy, wait_for
from trackhub import TrackhubWarning, VisdomLogger, read_run, setup_visdom_logging
from trackhub.backends.visdom import VisdomBackend
from trackhub.cli.main import main
from trackhub.testing import BackendContract


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with visdom_server(tmp_path_factory.mktemp("visdom")) as server:
        yield server


class TestContract(BackendContract):
    lacks = {"artifacts", "times", "nan", "infinity"}

    @pytest.fixture(autouse=True)
    def address(self, server):
        self.url = server.url

    def make_backend(self, folder):
        return VisdomBackend(self.url)

    def read_back(self, folder, run):
        return read_visdom(self.url, run)


class TestOverHttp(OverHttp):
    name = "visdom"

    @pytest.fixture(autouse=True)
    def through_proxy(self, server):
        with FaultyProxy(server.port) as self.proxy:
            self.url, self.options = server.url, {"server": "127.0.0.1", "port": self.proxy.server_port}
            yield

    def stored(self, run):
        return read_visdom(self.url, run)

    def test_a_long_curve_is_appended_to_and_other_points_are_merged_in(self):
        with self.logger() as logger:
            log_line(logger, 500)
            for step, value in [(502, 502), (501, 0), (501, 501), (503, 503)]:
                wait_for(logger.flush)
                logger.log_metrics({"loss": value}, step)
        appended = [json.loads(body)["data"][0]["x"] for path, body in self.proxy.requests if path == "/update"]
        assert appended[-2:] == [[502], [503]]
        assert curve(self.stored(read_run("run"))) == line(503)

    @pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
    def test_text_stays_text_and_comes_once_when_a_save_fails(self):
        faults = [500, None, 500]
        with self.logger() as logger:
            self.proxy.fault = lambda path, body: faults.pop() if path == "/save" and faults else None
            for step in (1, 2):
                logger.log_text("notes", f"<script>{step}</script>", step)
        assert self.sync("--restart") == 0
        assert self.stored(read_run("run")).texts == ["<script>1</script>", "<script>2</script>"]


def test_the_helper_logs_an_engine(server):
    train(setup_visdom_logging, server="127.0.0.1", port=server.port, env="helper", num_workers=0)
    env, panes = panes_of(server.url, read_run("run"))
    stored = stored_in(panes)
    assert (env, {key: curve(stored, key) for key in stored.scalars}) == ("helper", TRAINED)


def test_runs_that_share_an_env_keep_their_own_panes_and_the_client_is_at_hand(server):
    for last in (1, 2):
        with VisdomLogger("127.0.0.1", server.port, env="shared", run_dir=f"run{last}") as logger:
            log_line(logger, last)
    assert [curve(read_visdom(server.url, read_run(f"run{last}"))) for last in (1, 2)] == [line(1), line(2)]
    assert logger.vis.env == "shared" and logger.vis.win_exists(panes_of(server.url, read_run("run1"))[1][0]["id"])


def test_a_resume_brings_back_an_environment_that_the_server_has_lost(server):
    with VisdomLogger(server.url, env="lost", run_dir="run") as logger:
        log_line(logger, 2)
    urlopen(f"{server.url}/delete_env", b'{"eid": "lost"}', timeout=120).close()
    assert "lost" not in ask(server.url, "env_state")
    with (
        pytest.warns(TrackhubWarning, match="sent again"),
        VisdomLogger(server.url, env="lost", run_dir="run") as logger,
    ):
        logger.log_metrics({"loss": 3}, 3)
    assert curve(read_visdom(server.url, read_run("run"))) == line(3)


def test_what_visdom_cannot_show_is_warned_about_once(server):
    Path("file").write_text("content")
    with pytest.warns(TrackhubWarning) as caught, VisdomLogger(server.url) as logger:
        for step in (1, 2):
            logger.log_metrics({"loss": math.nan}, step)
            logger.log_artifact("file", step=step)
    assert [("not_finite/loss" in str(item.message), "no artifact" in str(item.message)) for item in caught] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"server": "127.0.0.1", "port": "eighty"}, ValueError, "port must be"),
        ({"server": "ftp://127.0.0.1"}, ValueError, "http"),
        ({"env": "x" * 300}, ValueError, "env must be"),
        ({"log_to_filename": "log"}, TypeError, "no option 'log_to_filename'"),
    ],
)
def test_a_wrong_setting_raises_at_the_call(server, options, error, words):
    with pytest.raises(error, match=words):
        VisdomLogger(**{"server": server.url} | options)


def test_a_url_keeps_its_port_and_loses_its_password_in_manual_delivery(server):
    with VisdomLogger(server.url.replace("//", "//ada:made-up@"), run_dir="run", delivery="manual") as logger:
        log_line(logger, 3)
    assert b"made-up" not in everything_in("run")
    assert main(["sync", "run"]) == 0
    assert curve(read_visdom(server.url, read_run("run"))) == line(3)


def test_a_server_with_a_login_may_start_late_and_be_killed(tmp_path, monkeypatch):
    server = visdom_server(tmp_path / "server", login=("ada", "made-up-password"), base_url="/board")
    for name, value in {"SERVER_URL": "127.0.0.1", "PORT": str(server.port), "USERNAME": "ada"}.items():
        monkeypatch.setenv(f"VISDOM_{name}", value)

    def saved(run_dir):
        return stored_in(json.loads((server.folder / ".visdom" / f"{run_dir}.json").read_text())["jsons"].values())

    def logger_for(run_dir, **options):
        return VisdomLogger(env=run_dir, run_dir=run_dir, close_timeout=120, **{"base_url": "/board"} | options)

    with pytest.warns(TrackhubWarning, match="cannot be reached|recovered"):
        logger = logger_for("late", password="made-up-password")
        log_line(logger, 200)
        with server:
            wait_for(logger.flush)
        logger.log_metrics({"loss": 201}, 201)
        assert not logger.flush()
        server.start()
        logger.close()
    try:
        assert (curve(saved("late")), saved("late").status) == (line(201), "finished")
        for password, words in [(None, "VISDOM_PASSWORD"), ("made-up-mistake", "the login")]:
            with (
                pytest.warns(TrackhubWarning, match=f"refuses.*{words}"),
                logger_for("run", password=password) as logger,
            ):
                log_line(logger, 2)
        monkeypatch.setenv("VISDOM_PASSWORD", "made-up-password")
        assert main(["sync", "run"]) == 0
        assert curve(saved("run")) == line(2)
        with pytest.raises(ValueError, match="no Visdom server at this address"):
            logger_for("astray", base_url="/elsewhere")
    finally:
        server.stop()
    assert b"made-up" not in everything_in("late") + everything_in("run")
