import gc
import json
import shutil
import threading
import zlib
from pathlib import Path

import msgspec
import pytest

from tests.backends.readers import read_mlflow, read_tensorboard
from tests.helpers import curve, identity, log_steps, points
from tests.mirror.machines import Machine, tell
from tests.servers import wait_for
from trackhub import HubLogger, TrackhubWarning, read_run, read_runs
from trackhub.analysis.scanning import Scanner
from trackhub.analysis.watching import WatchedRun
from trackhub.cli.main import main
from trackhub.delivery.sweep_names import sweep_folders
from trackhub.journal.folder import RunFolder, fetched
from trackhub.mirror import pieces, pushing, trees
from trackhub.mirror.bucket import Bucket

SAMPLES = Path(__file__).parent.parent / "samples"


def sweep(bucket, count=3, **options):
    for index in range(count):
        with HubLogger(run_dir=f"{bucket}/sweep/{index}", params={"lr": index}, **options) as logger:
            for step in range(50):
                logger.log_metrics({"validation/loss": index + 1 / (step + 1)}, step)


def upload(folder, url):
    for path in filter(Path.is_file, folder.rglob("*")):
        Bucket(url).upload(path, path.relative_to(folder).as_posix())


def test_every_command_takes_a_url(bucket, bucket_proxy, elsewhere, capsys):
    sweep(bucket)
    elsewhere()
    bucket_proxy.exchanges.clear()
    capsys.readouterr()
    assert main(["ls", bucket]) == main(["compare", bucket]) == 0
    assert f"{bucket}/sweep/2" in capsys.readouterr().out
    assert len(bucket_proxy.exchanges) <= 2 * 2 + 3 * (3 + 2)
    assert main(["label", f"{bucket}/sweep/1", "--tag", "best"]) == 0
    assert main(["show", f"{bucket}/sweep/1"]) == main(["watch", bucket, "--once"]) == 0
    assert main(["report", bucket, "--output", "page.html"]) == main(["export", bucket, "--output", "all.csv"]) == 0
    assert len(Path("all.csv").read_text().splitlines()) == 151
    elsewhere()
    assert [run.params["lr"] for run in read_runs(bucket, tags="best")] == [1]
    assert main(["ls", f"{bucket}/nothing"]) == main(["ls", "s3://missing"]) == 2
    assert "does not exist" in capsys.readouterr().err


def test_a_third_machine_syncs_once_and_prunes(bucket, mlflow_server, elsewhere):
    url = f"{bucket}/a"
    with HubLogger(run_dir=url) as logger:
        log_steps(logger, range(20))
        for step in range(3):
            Path("model.pt").write_text(f"weights {step}")
            logger.log_artifact("model.pt", step=step)
    for _ in range(2):
        elsewhere()
        assert main(["sync", url, "--to", "mlflow", "--option", f"tracking_uri={mlflow_server.url}"]) == 0
        assert main(["sync", url, "--to", "tensorboard"]) == 0
        run = read_run(url)
        assert points(read_tensorboard(run.path / "tensorboard"), "loss") == identity(range(20))
    stored = read_mlflow(mlflow_server.url, run, artifacts=True)
    assert (points(stored, "loss"), stored.status, len(stored.files)) == (identity(range(20)), "finished", 3)
    elsewhere()
    assert main(["prune", url, "--keep", "1"]) == 0
    assert len(Bucket(url).files("blobs")) == 1
    elsewhere()
    run = read_run(url)
    assert ([Path(each.path).read_text() for each in run.artifacts["model.pt"]], run.damaged_lines) == (
        ["weights 2"],
        0,
    )


def test_an_import_goes_into_a_bucket_once(bucket, elsewhere):
    Path("metrics.csv").write_text("step,loss\n0,0\n1,1\n")
    for _ in range(2):
        assert main(["import", "metrics.csv", "--into", bucket]) == 0
        elsewhere()
    (run,) = read_runs(bucket)
    assert curve(run, "loss") == identity(range(2))


def test_following_costs_as_much_as_is_new(bucket, bucket_proxy, s3_server, monkeypatch):
    monkeypatch.setattr(trees, "SHORTEST_PAUSE", 0.2)
    monkeypatch.setattr(trees, "LISTING_INTERVAL", 0.2)
    others = set(threading.enumerate())
    scanner = Scanner([bucket])
    (follower,) = (thread for thread in set(threading.enumerate()) - others if thread.name == "trackhub-follow")
    assert scanner.scan() == {}
    process = Machine("job", f"{bucket}/a", interval=1000, AWS_ENDPOINT_URL=s3_server.url).start("""
        with trackhub.HubLogger(run_dir=url) as logger:
            noise = np.random.default_rng(0)
            for step in range(20_000):
                logger.log_metrics({f"k{index}": value for index, value in enumerate(noise.random(10).tolist())}, step)
            for step in range(3):
                say(logger.flush())
                input()
                log(logger, [step])
    """)
    ((folder, _),) = wait_for(scanner.scan).values()
    assert len(read_run(folder.path).scalars["k0"]) == 20_000
    bucket_proxy.exchanges.clear()
    for _ in range(2):
        assert tell(process) == "True"
    assert folder.has_writer()
    process.communicate("\n")
    wait_for(lambda: not folder.has_writer())
    assert curve(read_run(folder.path), "loss") == identity(range(3))
    assert sum(received for _, path, _, received in bucket_proxy.exchanges if "?" not in path) < 200_000
    del scanner
    gc.collect()
    wait_for(lambda: not follower.is_alive())


def test_media_that_never_left_their_machine_are_no_damage(bucket, bucket_proxy, mlflow_server):
    url = f"{bucket}/a"
    bucket_proxy.fault = lambda path, body: 500 if "/blobs/" in path else None
    first = Machine("first", url)
    process = first.start("""
        logger = trackhub.HubLogger(run_dir=url)
        logger.log_image("sample", np.zeros((4, 4, 3), "uint8"), 0)
        log(logger, range(5))
        say(logger.flush())
        input()
    """)
    assert process.first_line.strip() == "False"
    bucket_proxy.fault = lambda path, body: 500 if "/blobs/" in path and body else None
    run = read_run(url)
    assert (curve(run, "loss"), run.images, run.damaged_lines) == (identity(range(5)), {}, 0)
    first.vanish(process)
    Machine("second", url).run(f"""
        with trackhub.HubLogger({{"mlflow": {{"tracking_uri": "{mlflow_server.url}"}}}}, run_dir=url) as logger:
            log(logger, range(5, 8))
            assert logger.flush()
    """)


def test_what_arrived_after_a_machines_last_piece_counts_if_it_is_whole(bucket, bucket_proxy, mlflow_server, elsewhere):
    url = f"{bucket}/a"
    for name in ("whole/a", "whole/b", "half/a", "half/held"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    bucket_proxy.fault = lambda path, body: 500 if path.endswith("/held") else None
    first = Machine("first", url, interval=1000)
    process = first.start("""
        logger = trackhub.HubLogger(run_dir=url)
        logger.log_image("sample", np.zeros((4, 4, 3), "uint8"), 0)
        logger.log_artifact("whole", step=0)
        logger.log_artifact("half", step=0)
        say(logger.flush())
        input()
    """)
    wait_for(lambda: len(Bucket(url).files("blobs")) == 4)
    first.vanish(process)
    Machine("second", url).run(f"""
        backends = {{"mlflow": {{"tracking_uri": "{mlflow_server.url}"}}}}
        with trackhub.HubLogger(backends, run_dir=url, if_exists="append") as logger:
            log(logger, range(3))
            assert logger.flush()
    """)
    elsewhere()
    run = read_run(url)
    assert (list(run.images), list(run.artifacts)) == (["sample"], ["whole"])
    stored = read_mlflow(mlflow_server.url, run, artifacts=True)
    texts = sorted(content for name, content in stored.files.items() if not name.endswith(".png"))
    assert (len(stored.images), texts) == (1, [b"whole/a", b"whole/b"])


def test_a_blob_whose_name_two_pieces_share_is_uploaded(bucket, monkeypatch, elsewhere):
    with HubLogger(run_dir=f"{bucket}/a", provenance=False) as logger:
        log_steps(logger, range(2))
        assert logger.flush()
        monkeypatch.setattr(pushing, "LARGEST_PIECE", 20)
        Path("model.pt").write_text("weights")
        logger.log_artifact("model.pt", step=1)
    elsewhere()
    assert Path(read_run(f"{bucket}/a").artifacts["model.pt"][0].path).read_text() == "weights"


def test_a_run_folder_that_is_copied_into_a_bucket_again_shows_what_is_new(bucket):
    for end in (5, 10):
        with HubLogger(run_dir="run") as logger:
            log_steps(logger, range(end - 5, end))
        upload(Path("run"), f"{bucket}/a")
        assert curve(read_run(f"{bucket}/a"), "loss") == identity(range(end))


@pytest.mark.parametrize(
    "sample",
    sorted(path.parent for path in SAMPLES.glob("format-*/**/run.json")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_a_run_folder_that_was_copied_into_a_bucket_opens_and_goes_on(bucket, sample, elsewhere):
    shutil.copytree(sample, "sample")
    upload(Path("sample"), f"{bucket}/old")
    expected = read_run("sample")

    def check(run):
        assert all(repr(curve(run, key)) == repr(curve(expected, key)) for key in expected.scalars)
        assert (run.id, run.params, run.images.keys()) == (expected.id, expected.params, expected.images.keys())

    check(*read_runs(bucket))
    with HubLogger(run_dir=f"{bucket}/old", if_exists="append") as logger:
        logger.log_summary({"late": 1})
    elsewhere()
    check(run := read_run(f"{bucket}/old"))
    assert run.summary["late"] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"runs": {"/../../outside": "0123456789abcdef"}},
        {"notes": {"": {"../../outside.json": [9, "text"]}}},
        {"notes": {"": {"labels/../../../outside.json": [9, "text"]}}},
        {"logs": {"x": {"run": "", "name": "../outside.jsonl", "extents": []}}},
        {"logs": {"x": {"run": "", "name": "journal/0001.jsonl", "extents": [["../b/secret", 0, 9, 0]]}}},
        {"format": 99},
    ],
)
def test_an_index_that_leads_elsewhere_costs_only_its_run(bucket, change, elsewhere, tmp_path):
    sweep(bucket, 2)
    store = Bucket(f"{bucket}/sweep/0")
    name, size = max(store.files().items())
    index = msgspec.to_builtins(pieces.decode_index(store.get(name, 0, size), "")) | change
    packed = zlib.compress(json.dumps(index).encode())
    store.put(pieces.piece_name("owner", 99), packed + len(packed).to_bytes(4))
    elsewhere()
    with pytest.warns(TrackhubWarning, match="sweep/0 is left out.*(damaged|upgrade)"):
        assert [run.name for run in read_runs(bucket)] == ["1"]
    assert not list(tmp_path.rglob("outside*"))


def test_no_listed_name_leads_out_of_the_cache(bucket, monkeypatch):
    """SeaweedFS tidies such names, and S3 does not."""
    names = ["../outside", "a/../../outside", "/outside", "a//b", "..", "plain"]
    listing = {f"{bucket.removeprefix('s3://')}/{name}": {"size": 1, "type": "file"} for name in names}
    monkeypatch.setattr("s3fs.S3FileSystem.find", lambda *arguments, **options: listing)
    assert Bucket(bucket).files() == {"plain": 1}


def test_a_month_of_pieces_leaves_few_and_sends_each_byte_few_times():
    sizes, sent = {}, 0
    for number in range(30_000):
        absorbed = pieces.pieces_to_absorb(sizes, 4000, pushing.GROWTH)
        sizes[f"{number:09d}"] = size = 4000 + sum(map(sizes.pop, absorbed))
        sent += size
        assert len(sizes) < 40 + 2 * 4000 * number / pieces.LARGEST_PIECE
    assert sent < 6 * 4000 * 30_000


def test_readers_call_a_run_by_its_url(bucket, elsewhere, capsys):
    sweep(bucket, 1)
    url = f"{bucket}/sweep/0"
    elsewhere()
    for command in (["ls"], ["ls", "--json"], ["show"], ["show", "--json"], ["compare", "--json"]):
        capsys.readouterr()
        assert main([*command, url]) == 0
        printed = capsys.readouterr().out
        assert url in printed and "trackhub-buckets" not in printed, command


def test_watch_knows_how_long_a_run_in_a_bucket_has_been_silent(bucket, elsewhere):
    with HubLogger(run_dir=f"{bucket}/a") as logger:
        log_steps(logger, range(5))
    elsewhere()
    run = WatchedRun(fetched(f"{bucket}/a"), set(), is_new=True)
    assert [(event.event, event.path) for event in run.read(600)] == [("finished", f"{bucket}/a")]
    assert run.silence < 600


def test_a_label_that_the_bucket_refuses_is_sent_by_sync(bucket, bucket_proxy, elsewhere, capsys):
    sweep(bucket, 1)
    bucket_proxy.fault = lambda path, body: 403 if body else None
    assert main(["label", bucket, "--tag", "best"]) == 2
    assert f"trackhub sync {bucket}/sweep/0" in capsys.readouterr().err
    bucket_proxy.fault = lambda path, body: None
    assert main(["sync", f"{bucket}/sweep/0"]) == 0
    elsewhere()
    assert len(read_runs(bucket, tags="best")) == 1


def test_a_name_on_a_tracker_does_not_depend_on_where_the_cache_is(bucket):
    path = RunFolder(f"{bucket}/sweep/0").path
    assert path.is_relative_to(Path.cwd()) and sweep_folders(path) == ""


def test_a_listing_that_is_only_long_gets_its_time(bucket, elsewhere, monkeypatch):
    sweep(bucket, 1)
    elsewhere()
    entries = Bucket.entries

    def slow_entries(self, folder="", timeout=10):
        if timeout < 60:
            raise ConnectionError("no answer in time")
        return entries(self, folder, timeout)

    monkeypatch.setattr(Bucket, "entries", slow_entries)
    assert len(read_runs(bucket)) == 1


def test_a_run_that_begins_later_inside_another_is_found(bucket, elsewhere, monkeypatch):
    monkeypatch.setattr(trees, "LISTING_INTERVAL", 0.2)
    sweep(bucket, count=1)
    elsewhere()
    scanner = Scanner([bucket])
    assert len(scanner.scan()) == 1
    upload(SAMPLES / "format-2" / "imported", f"{bucket}/sweep/0/evaluations/test")
    wait_for(lambda: len(scanner.scan()) == 2)
    scanner = None
    gc.collect()
    wait_for(lambda: all(thread.name != "trackhub-follow" for thread in threading.enumerate()))


@pytest.mark.parametrize("is_live", [True, False])
def test_the_stores_clock_says_whether_a_run_is_live(bucket, monkeypatch, is_live):
    writer = Machine("writer", bucket, interval=600)
    script = """
        true_time = time.time
        time.time = lambda: true_time() + float(sys.argv[2])
        logger = trackhub.HubLogger(run_dir=url)
        say(logger.flush())
        input()
    """
    process = writer.start(script, "-3600" if is_live else "3600")
    monkeypatch.setattr("trackhub.mirror.remote.LIVE_SECONDS", 600 if is_live else 0.5)
    if not is_live:
        wait_for(lambda: min(Bucket(bucket).age(name) for name in Bucket(bucket).files()) >= 2)
    status = read_run(bucket).status
    writer.vanish(process)
    assert status == ("running" if is_live else "killed")
