"""A worker is forked while a thread of the logger's holds a lock that the worker needs."""

import os
from pathlib import Path

import pytest

from tests.helpers import curve, run_script

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

JOB = """
import multiprocessing, os, sys, tempfile, threading, trackhub
from tests.helpers import Faulty

parent, is_paused, may_go_on = os.getpid(), threading.Event(), threading.Event()

def pause():
    if os.getpid() == parent and threading.current_thread().name.startswith("trackhub"):
        is_paused.set()
        may_go_on.wait()

def pause_at(event, text):
    sys.addaudithook(lambda name, arguments: name == event and text in str(arguments[0]) and pause())

with trackhub.BaseLogger(Faulty(lambda call, _: call == "write" and {tracker}), run_dir="run") as logger:
    logger.log_metrics({{"loss": 0.5}}, 1)
    {trainer}
    assert is_paused.wait(60)
    worker = multiprocessing.get_context("fork").Process(target=lambda: print({worker}))
    worker.start()
    worker.join(30)
    worker.kill()
    may_go_on.set()
"""


def workers_answer(worker, *, tracker="None", trainer="pass"):
    job = run_script(JOB.format(worker=worker, tracker=tracker, trainer=trainer))
    assert job.returncode == 0, job.stderr
    assert curve("run", "loss") == [(1, 0.5)]
    return job.stdout.strip()


def test_a_worker_imports_the_package_that_a_tracker_is_half_way_through():
    Path("codec").mkdir()
    Path("codec/__init__.py").write_text("import codec.first, codec.second\nTOTAL = codec.first.A + codec.second.B")
    Path("codec/first.py").write_text("A = 1")
    Path("codec/second.py").write_text("import __main__\n__main__.pause()\nB = 2")
    assert workers_answer("__import__('codec').TOTAL", tracker="__import__('codec')") == "3"


def test_a_worker_opens_an_image_while_the_first_one_is_being_logged():
    from PIL import Image

    Image.new("RGB", (3, 2)).save("photo.jpg")
    log = "pause_at('exec', 'PngImagePlugin'); import numpy; logger.log_image('seen', numpy.zeros((4, 4)), 1)"
    opens = "__import__('PIL.PngImagePlugin').Image.open('photo.jpg').size"
    assert workers_answer(opens, trainer=log) == "(3, 2)"


def test_a_worker_makes_a_temporary_folder_while_a_tracker_looks_for_the_place():
    looks = "(pause_at('open', os.sep), setattr(tempfile, 'tempdir', None), tempfile.gettempdir())"
    assert workers_answer("os.rmdir(tempfile.mkdtemp()) or 'made'", tracker=looks) == "made"
