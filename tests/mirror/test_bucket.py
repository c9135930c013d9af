import gc
import os
import weakref
from pathlib import Path

import pytest

from tests.servers import wait_for
from trackhub import HubLogger
from trackhub.mirror.bucket import Bucket
from trackhub.support.urls import local_path, url_of


def test_the_requests(bucket, bucket_proxy, tmp_path):
    store = Bucket(bucket)
    assert store.files() == store.entries() == {}
    assert store.create("a/one", b"first")
    assert not store.create("a/one", b"second")
    assert store.get("a/one", 1, 4) == b"irs"
    (tmp_path / "file").write_bytes(b"12345678")
    store.upload(tmp_path / "file", "a/b/[x]")
    store.put("a/b/x", b"")
    assert store.files("a") == {"one": 5, "b/[x]": 8, "b/x": 0}
    assert store.entries("a") == {"one": 5, "b": None}
    assert 0 <= store.age("a/one") < 600
    store.download("a/b/[x]", tmp_path / "new" / "file")
    assert (tmp_path / "new" / "file").read_bytes() == b"12345678"
    store.delete(["a/one", "a/b/[x]"])
    assert store.files() == {"a/b/x": 0}
    with pytest.raises(FileNotFoundError):
        store.get("a/one", 0, 1)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_no_outage(bucket):
    Bucket(bucket).put("file", b"content")
    with pytest.raises(OSError, match="the disk has no room"):
        Bucket(bucket).download("file", Path("/dev/full"))


def test_each_failure_names_its_fix(bucket, bucket_proxy, monkeypatch):
    for request in (Bucket.files, Bucket.entries):
        with pytest.raises(FileNotFoundError, match="does not exist: create it"):
            request(Bucket("s3://missing/runs"))
    bucket_proxy.fault = lambda path, body: 500
    with pytest.raises(ConnectionError, match="cannot be reached"):
        Bucket(bucket).files()
    bucket_proxy.fault = lambda path, body: None
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-and-wrong")
    with pytest.raises(PermissionError, match="check the credentials"):
        Bucket(bucket).files()
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(PermissionError, match="set AWS_ACCESS_KEY_ID"):
        Bucket(bucket).files()


@pytest.mark.parametrize("typed", ["s3://lab/runs/a", "S3://lab/runs/a/", "s3:/lab//runs/a"])
def test_a_url_and_its_copy_lead_to_each_other(typed):
    assert url_of(local_path(typed, "run_dir")) == "s3://lab/runs/a"


@pytest.mark.parametrize(
    "url", ["s3://", "s3://lab/../../x", "s3://id:secret@lab/a", "s3://lab/a?x=1", "zip://a::s3://b"]
)
def test_a_url_that_is_no_folder_in_a_bucket_is_refused(url):
    with pytest.raises(ValueError, match="run_dir must") as caught:
        local_path(url, "run_dir")
    assert "secret" not in str(caught.value)


def test_a_folder_that_is_only_named_like_a_copy_leads_to_no_bucket():
    assert url_of(os.path.abspath("trackhub-buckets/s3/lab/runs/a")) is None


def test_no_request_that_a_checkpoint_waits_for_gets_a_long_timeout(bucket, monkeypatch):
    timeouts = []
    monkeypatch.setattr("trackhub.mirror.bucket._within", lambda store, seconds: timeouts.append(seconds) or {})
    store = Bucket(bucket)
    assert store.entries() == store.files() == {}
    store.delete(["a"])
    assert len(timeouts) == 3 and max(timeouts) < 11


def test_an_error_that_was_handled_keeps_nothing_of_the_caller_alive(bucket):
    def trial():
        logger = HubLogger(run_dir=bucket)
        assert Bucket(bucket).version("missing") is None
        logger.close()
        return weakref.ref(logger)

    gc.disable()
    try:
        logger = trial()
        wait_for(lambda: logger() is None, 20)
    finally:
        gc.enable()
