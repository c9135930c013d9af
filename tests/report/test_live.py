"""`trackhub serve`, and a file that keeps itself up to date."""

import argparse
import http.client
import json
import math
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

from tests.report.made import Writer, make_run
from tests.report.test_browser import card, expect, plotted
from trackhub.analysis.output import replace_file
from trackhub.analysis.runs import folders_at, read_overviews
from trackhub.cli import serve
from trackhub.journal.records import End, Failure, Image, Scalars, Text
from trackhub.report import live
from trackhub.report.access import Access
from trackhub.report.page import PageOptions, render_page

server = pytest.importorskip("trackhub.report.server")


def command(*words):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return serve.run(parser.parse_args(words))


@contextmanager
def serving(capsys, *words):
    """Gives the address that the command printed."""
    made, create = [], server.create_server
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(live, "FRESH_SECONDS", 0)
        patch.setattr(live, "READING_SECONDS", math.inf)  # Or a busy machine's first answer would lack some runs.
        patch.setattr(server, "create_server", lambda app: made.append(create(app)) or made[0])
        thread = threading.Thread(target=command, args=words)
        thread.start()
        while thread.is_alive() and not (made and made[0].started):
            time.sleep(0.01)
        try:
            yield capsys.readouterr().out.strip()
        finally:
            made[0].should_exit = True
            thread.join()


@contextmanager
def reserved(port=0):
    """Gives a port that a server can listen on, and that no other test is handed meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        yield holder.getsockname()[1]


@pytest.fixture
def address(capsys):
    """Serves the folder `runs`."""
    Path("runs").mkdir()
    with serving(capsys, "--port", "0") as address:
        yield address


def ask(address, path, question=None, *, method="GET", token=None, **headers):
    parts = urlsplit(address)
    query = urlencode({"token": parts.query.removeprefix("token=") if token is None else token})
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request(method, f"{path}?{query}&{urlencode({'ask': json.dumps(question)})}", headers=headers)
    response = connection.getresponse()
    answer = response.status, response.read()
    connection.close()
    return answer


def test_only_the_tokens_holder_is_answered_and_only_from_the_runs(address):
    Path("outside.png").write_text("private")
    make_run("runs/a", {"loss": [1]}, more=lambda _: [Image(0, "leak", 0, "../../outside.png", 1, 1)])
    assert urlsplit(address).hostname == "127.0.0.1"
    for path, question in ("/", None), ("/state", 0), ("/curves", [[0], ["loss"]]), ("/details", [0]):
        assert ask(address, path, question, Host="localhost:9000")[0] == 200
        for wrong in {"token": ""}, {"token": "é"}, {"Host": "example.org"}, {"Host": "localhost.example.org:80"}:
            assert ask(address, path, question, **wrong)[0] == 403
        assert ask(address, path, question, method="POST")[0] == 405
    assert json.loads(ask(address, "/details", [0, 99])[1])["images"] == []
    assert [ask(address, path)[0] for path in ("/runs/a/run.json", "/../outside.png", "/curves")] == [404, 404, 400]


def test_no_token_serves_twice_and_a_key_is_private_and_for_one_port_and_folder(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").resolve()))
    first, again = Access.at(1, [Path("a")]), Access.at(1, [Path("a")])
    assert first.key == again.key and first.token != again.token
    assert first.key not in (Access.at(2, [Path("a")]).key, Access.at(1, [Path("b")]).key)
    assert Path("state/trackhub/serve").stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    assert Access.at(1, [Path("a")]).key != Access.at(1, [Path("a")]).key


def test_only_what_has_changed_is_sent_again(address):
    for name in "abc":
        make_run(f"runs/{name}", {"loss": [1]})

    def state(since):
        return json.loads(ask(address, "/state", since)[1])

    first = state(0)
    assert (len(first["changed"]), state(first["revision"])["changed"]) == (3, [])
    make_run("runs/b", {"loss": [0]}, first=1)
    second = state(first["revision"])
    assert ([run["label"] for run in second["changed"]], second["layout"]) == (["b"], None)
    Path("runs/c/run.json").write_text("")
    third = state(second["revision"])
    assert third["ids"] == first["ids"][:2] and "runs/c is left out" in third["problems"][0]


def test_runs_that_take_long_to_read_come_later(monkeypatch):
    monkeypatch.setattr(live, "FRESH_SECONDS", 0)
    library = live.Library([make_run("runs/a")])
    for seconds, shown, unread in (-1, 0, 1), (math.inf, 1, 0):
        monkeypatch.setattr(live, "READING_SECONDS", seconds)
        state = library.state(0)
        assert (len(state["ids"]), state["unread"]) == (shown, unread)


def test_a_port_that_is_taken_is_named_and_a_restart_passes_over_it_alike(capsys, monkeypatch):
    with ExitStack() as ports:
        following = None
        while following is None:
            taken = ports.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            with suppress(OSError):
                following = ports.enter_context(reserved(taken + 1))
        monkeypatch.setattr(serve, "DEFAULT_PORT", taken)
        with pytest.raises(OSError, match="choose another with --port"):
            command(".", "--port", str(taken))
        for _ in range(2):
            with serving(capsys, ".") as address:
                assert urlsplit(address).port == following


def test_new_runs_and_points_come_and_the_zoom_stays(address, show):
    page = show(address)
    expect(page.locator("main")).to_contain_text("Waiting for a run to start.")
    writer, now = Writer("runs/live"), time.time()
    writer.append([Scalars(now, step, {"loss": step % 7, "tokens": 2 * step}) for step in range(10_000)])
    expect(card(page, "loss")).to_contain_text("thinned from 10,000 points")

    card(page, "loss").locator(".frame").press("+")
    expect(card(page, "loss")).not_to_contain_text("thinned")
    assert plotted(page, "loss")[0]["x"] == list(range(2499, 7501))
    zoom = plotted(page, "loss", "layout.xaxis.range")
    writer.append([Scalars(now, 10_000, {"loss": -5}), Text(now, "note", 1, "hello")])
    expect(card(page, "loss").get_by_title("Last value")).to_have_text("-5")
    expect(card(page, "note")).to_contain_text("hello")
    make_run("runs/other", {"loss": [1, 2]}, first=3000)
    writer.append([Failure(now, "OSError", "full", "the traceback"), End(now, "failed")])
    writer.close()
    expect(page.locator("#runs tbody tr")).to_contain_text(["livefailed", "otherfinished"])
    expect(page.locator(".about").first).to_contain_text("OSError: fullthe traceback")
    assert plotted(page, "loss", "layout.xaxis.range") == zoom

    page.get_by_label("Key to plot against").select_option("tokens")
    assert plotted(page, "loss")[0]["x"][-1] == 19_998
    expect(card(page, "loss")).to_contain_text("not drawn, for lack of tokens: other · loss")


def test_a_file_reloads_itself_until_its_run_ends(show):
    def draw():
        page = render_page(read_overviews(folders_at("run"), pytest.fail), PageOptions(reload_seconds=0.3))
        return replace_file("view.html", [page])

    writer = Writer("run")
    writer.append([Scalars(time.time(), 1, {"loss": 1})])
    # A hidden tab does not reload, and so the page is never replaced while it is being read.
    show.page.add_init_script('Object.defineProperty(document, "hidden", { value: true, writable: true })')
    page = show(draw())
    expect(page.locator("#written")).to_contain_text("updates itself")
    writer.append([End(time.time(), "finished")])
    writer.close()
    draw()
    page.evaluate("setTimeout(() => (document.hidden = false), 100)")
    expect(page.locator("#runs")).to_contain_text("finished")
    expect(page.locator("#written")).not_to_contain_text("updates itself")
