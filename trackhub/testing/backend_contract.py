"""What every backend must do, as a pytest suite."""

import io
import json
import math
import random
import re
import time
import warnings
import wave
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import pytest
from numpy.typing import NDArray

from trackhub.backends.base import Backend
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange, change_labels
from trackhub.journal.records import Provenance, SystemMetrics
from trackhub.loggers.base import BaseLogger, Opening
from trackhub.loggers.door import session_of
from trackhub.runs import Run
from trackhub.runs.loading import read_run
from trackhub.support.notices import TrackhubWarning
from trackhub.support.shutdown import Ending
from trackhub.testing.contract import Contract, check, check_equal
from trackhub.testing.rig import Rig
from trackhub.testing.stored import Stored

# Demanded of a backend unless it `lacks` them.
CAPABILITIES = {
    "params": "params are stored",
    "text": "text is stored",
    "histograms": "histograms are stored",
    "images": "images are stored",
    "artifacts": "files and folders are stored",
    "times": "points keep the time at which they were logged",
    "nan": "NaN is stored as NaN",
    "infinity": "infinities are stored as infinities",
    "status": "a failed run is told from a finished one",
    "killed": "a killed run is told from a failed one",
    "once": "a point that is sent twice is stored once",
    "rewind": "a resume is corrected within the tracker's run, with no successor",
    "parallel": "two runs can be open in one process",
    "kinds": "summaries, axes, system metrics, captions, tables, audio, video and labels arrive in some form",
    "labels": "labels and their changes reach the tracker's own fields",
    "source": "the script, the commit and the reason for a failure arrive",
    "verify": "the tracker can be asked whether it still has a run",
}

ODD_NAMES = [
    *("mem (MB)", "AP@50", "AP50", "AP_50", "a.b", "a b", "a-b", "précision", "损失", "<b>&'\"", "50%", "tab\there"),
    *("train/loss", "val/top/1", "val", "/lead", "trail/", "a//b", "../up", "step", "global_step", "_step", "x" * 300),
    *("lr*wd", "what?", "[0]", "a|b", "$ref", "sys/name"),
]
TEXT = "<b>not bold</b> & *not italic*\nsecond line, é"
PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3) * 3
REPLAY_DELAY = 1.1  # Long enough to tell the time of logging from the time of delivery.
TIME_TOLERANCE = 0.002


class _LoggerWithSdk(BaseLogger):
    """As a named logger does, it opens a folder's run at once, and the same backend again if training starts over."""

    _opening = Opening(uses_sdk=True)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
class BackendContract(Contract):
    """The tests that a backend must pass. Subclass it as `Test...`, and write `make_backend` and `read_back`."""

    lacks: ClassVar[Set[str]] = frozenset()
    """The capabilities that the tracker does not have."""
    _capabilities = CAPABILITIES

    def make_backend(self, folder: Path) -> Backend:
        """Return a new backend object. Within a test, all get the same `folder` and must deliver to the same place."""
        raise NotImplementedError

    def read_back(self, folder: Path, run: Run) -> Stored:
        """Return what the tracker holds of this run. It should fail if the tracker has made more than one run of it."""
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path: Path) -> None:
        self._root = tmp_path
        self._rig = Rig(self.make_backend, self.read_back, tmp_path)

    def test_each_point_keeps_its_step(self) -> None:
        with self._rig.logger() as logger:
            for epoch, step in enumerate([0, 10, 250, 2**31 + 1], 1):
                logger.log_metrics({"loss": epoch / 4}, step)
                logger.log_metrics({"second call": -epoch}, step)
                logger.log_metrics({"per epoch": epoch * 2}, epoch)
        stored = self._rig.stored()
        check_equal(self._rig.curve(stored, "loss"), [(0, 0.25), (10, 0.5), (250, 0.75), (2**31 + 1, 1)])
        check_equal(self._rig.curve(stored, "second call"), [(0, -1), (10, -2), (250, -3), (2**31 + 1, -4)])
        check_equal(self._rig.curve(stored, "per epoch"), [(1, 2), (2, 4), (3, 6), (4, 8)])

    def test_odd_names_stay_apart(self) -> None:
        with self._rig.logger() as logger:
            logger.log_metrics({name: index for index, name in enumerate(ODD_NAMES)}, 1)
        stored = self._rig.stored()
        for index, name in enumerate(ODD_NAMES):
            check_equal(self._rig.curve(stored, name), [(1, index)])

    def test_values_that_are_not_finite_never_become_ordinary(self) -> None:
        with self._rig.logger() as logger:
            for step, value in enumerate([1.0, math.nan, math.inf, -math.inf, 0.5], 1):
                logger.log_metrics({"odd": value, "healthy": step}, step)
        stored = self._rig.stored()
        odd = dict(self._rig.curve(stored, "odd"))
        check_equal(self._rig.curve(stored, "healthy"), [(step, step) for step in range(1, 6)])
        check_equal({step: value for step, value in odd.items() if math.isfinite(value)}, {1: 1.0, 5: 0.5})
        if self.make_backend(self._root).largest_value:
            check_equal(self._rig.curve(stored, "not_finite/odd"), [(2, 1), (3, 1), (4, 1)])
        self._check_claim("nan", math.isnan(odd.get(2, 0)))
        self._check_claim("infinity", (odd.get(3), odd.get(4)) == (math.inf, -math.inf))

    def test_a_diverged_or_dead_run_does_not_look_healthy_until_it_has_recovered(self) -> None:
        self._needs("labels")
        logger = self._rig.logger()
        for step, value in [(1, 1), (2, 0.5), (3, math.inf), (4, math.nan)]:
            logger.log_metrics({"loss": value}, step)
        logger.close(status="killed")
        stored = self._rig.stored()
        check_equal(set(stored.labels["tags"]), {"diverged", "killed"} if "killed" in self.lacks else {"diverged"})
        with self._rig.logger() as logger:
            logger.rewind(2)
            logger.log_metrics({"loss": 0.25}, 3)
        stored = self._rig.stored()
        check_equal(self._rig.curve(stored, "loss"), [(1, 1), (2, 0.5), (3, 0.25)])
        check_equal([key for key, points in stored.scalars.items() if points], [self._rig.name("loss")])
        check_equal(list(stored.labels["tags"] or ()), [])

    def test_odd_labels_hold_up_nothing(self) -> None:
        odd = "<é> a/b, c:d=*?#%" * 50
        with self._rig.logger(name=odd, project=odd, group=odd, notes=odd * 20, tags=[odd, "=", "a b"]) as logger:
            logger.log_metrics({"loss": 1}, 1)
        cursor = self._rig.cursor()
        check_equal((cursor.status, cursor.rejected), ("finished", 0))
        check_equal(self._rig.curve(self._rig.stored(), "loss"), [(1, 1)])

    def test_a_repeated_step_keeps_the_later_value(self) -> None:
        with self._rig.logger() as logger:
            for step, value in [(298, 1), (299, 2), (299, 3), (300, 4)]:
                logger.log_metrics({"loss": value}, step)
        curve = self._rig.curve(self._rig.stored(), "loss")
        replaced = (299, 2)  # A tracker may keep this one too.
        check_equal([point for point in curve if point != replaced], [(298, 1), (299, 3), (300, 4)])

    def test_a_run_recorded_with_no_tracker_is_replayed_whole(self) -> None:
        params = {"optimizer.lr": 0.001, "name": "résumé", "top@1": 5, **{f"p{index}": index for index in range(300)}}
        self._record_every_kind(params)
        time.sleep(REPLAY_DELAY)
        self._rig.replay()
        self._rig.replay()
        stored = self._rig.stored()
        self._check_scalars(stored, read_run(self._root / "run"))
        self._check_params(stored, params)
        self._check_media(stored)

    def _record_every_kind(self, params: dict[str, object]) -> None:
        (self._root / "folder" / "inner").mkdir(parents=True)
        (self._root / "folder" / "inner" / "deep.txt").write_bytes(b"deep")
        (self._root / "model.bin").write_bytes(b"\0weights")
        with BaseLogger(run_dir=self._root / "run", params=params | {"long": "x" * 10_000}) as logger:
            for step in range(1, 121):
                logger.log_metrics({f"series/{index}": step / 8 + index for index in range(10)}, step)
            logger.log_text("notes", TEXT, 3)
            logger.log_histogram("weights", [0, 1, 1, 3, 3, 3], 4, bins=4)
            logger.log_image("sample", PIXELS, 5)
            logger.log_artifact(self._root / "model.bin", step=6)
            logger.log_artifact(self._root / "folder")

    def _check_scalars(self, stored: Stored, run: Run) -> None:
        for key, series in run.scalars.items():
            check_equal(
                self._rig.curve(stored, key), list(zip(series.steps.tolist(), series.values.tolist(), strict=True))
            )
        times = [point.time or 0 for point in sorted(stored.scalars[self._rig.name("series/0")])]
        self._check_claim("times", np.allclose(times, run.scalars["series/0"].times, rtol=0, atol=TIME_TOLERANCE))

    def _check_params(self, stored: Stored, params: dict[str, object]) -> None:
        found = {key: str(stored.params.get(self._rig.name(key))) for key in [*params, "long"]}
        arrived = all(_is_spelling_of(found[key], value) for key, value in params.items())
        self._check_claim("params", arrived and found["long"].startswith("x" * 200))

    def _check_media(self, stored: Stored) -> None:
        self._check_claim("text", any(TEXT in text for text in stored.texts))
        self._check_claim("histograms", [1, 2, 0, 3] in [list(counts) for counts in stored.histograms])
        self._check_claim("images", any(np.array_equal(_pixels_of(image), PIXELS) for image in stored.images))
        files = {(Path(path).name, content) for path, content in stored.files.items()}
        self._check_claim("artifacts", {("model.bin", b"\0weights"), ("deep.txt", b"deep")} <= files)

    def test_sending_everything_again_loses_nothing(self) -> None:
        with self._rig.logger() as logger:
            for step in (1, 2, 3):
                logger.log_metrics({"loss": step}, step)
        self._rig.replay(restart=True)
        curve = self._rig.curve(self._rig.stored(), "loss")
        check_equal(sorted(set(curve)), [(1, 1), (2, 2), (3, 3)])
        self._check_claim("once", len(curve) == 3)

    def test_the_same_folder_continues_the_same_run(self) -> None:
        for epochs, steps in [(10, [1, 2]), (20, [3, 4]), (30, [105])]:
            with self._rig.logger() as logger:
                logger.log_params({"epochs": epochs, f"new{epochs}": 1})
                for step in steps:
                    logger.log_metrics({"AP@50": step * 2}, step)
        stored = self._rig.stored()
        check_equal(self._rig.curve(stored, "AP@50"), [(1, 2), (2, 4), (3, 6), (4, 8), (105, 210)])
        if "params" not in self.lacks:
            check_equal([float(stored.params[self._rig.name(key)]) for key in ("epochs", "new10", "new30")], [30, 1, 1])

    def _train(self, first: int, last: int, value: float) -> None:
        with self._rig.logger(params={"lr": value}) as logger:
            logger.rewind(first - 1, key="loss")
            for step in range(first, last + 1):
                logger.log_metrics({"loss": value, f"only/{value}/{last}": step}, step)
                logger.log_metrics({"by tokens": value}, 1000 * step)

    def test_after_resumes_the_tracker_has_the_curves_and_params_of_the_run(self) -> None:
        for first, last, value in [(1, 6, 1), (4, 8, 2), (3, 4, 3)]:
            self._train(first, last, value)
        stored, run = self._rig.stored(), read_run(self._root / "run")
        check_equal(self._rig.curve(stored, "loss"), [(1, 1), (2, 1), (3, 3), (4, 3)])
        check_equal(self._rig.curve(stored, "by tokens"), [(1000, 1), (2000, 1), (3000, 3), (4000, 3)])
        check_equal({key for key, points in stored.scalars.items() if points}, set(map(self._rig.name, run.scalars)))
        if "params" not in self.lacks:
            check_equal(float(stored.params[self._rig.name("lr")]), 3)

    def test_a_resume_needs_a_successor_only_if_points_come_out_otherwise(self) -> None:
        generations = []
        for first, last, value in [(1, 6, 1), (7, 8, 1), (4, 9, 1), (4, 5, 2)]:
            with self._rig.logger() as logger:
                logger.rewind(first - 1)
                for step in range(first, last + 1):
                    logger.log_metrics({"loss": value}, step)
            expected = [(step, value if step >= first else 1) for step in range(1, last + 1)]
            check_equal(self._rig.curve(self._rig.stored(), "loss"), expected)
            generations.append(self._rig.cursor().generation)
        check(not any(generations[:-1]), "a resume that changed no point has made a successor")
        self._check_claim("rewind", not generations[-1])

    def test_a_run_that_is_corrected_in_place_has_only_the_media_in_force(self) -> None:
        self._needs("rewind")
        for attempt, steps in enumerate([(1, 2, 3, 4), (3,)], 1):
            with self._rig.logger() as logger:
                logger.rewind(steps[0] - 1)
                for step in steps:
                    logger.log_metrics({"loss": 1}, step)
                    logger.log_text("notes", f"<{attempt}{step}>", step)
                    logger.log_image("sample", np.full((2, 2), 10 * attempt + step, np.uint8), step)
                    logger.log_histogram("weights", [0] * (10 * attempt + step), step, bins=1)
                if attempt == 1:
                    logger.log_image("abandoned", PIXELS, 4, caption="<caption>")
        stored, in_force = self._rig.stored(), [11, 12, 23]
        if "text" not in self.lacks:
            check_equal(sorted(re.findall(r"<\w+>", "".join(stored.texts))), [f"<{mark}>" for mark in in_force])
        if "images" not in self.lacks:
            shades = [int(_pixels_of(image).max()) for image in stored.images]
            check_equal(sorted(shades), in_force)
        if "histograms" not in self.lacks:  # A tracker may show only the latest.
            totals = sorted(map(sum, stored.histograms))
            check_equal(totals, in_force if len(totals) > 1 else in_force[-1:])

    @pytest.mark.parametrize("logger_class", [BaseLogger, _LoggerWithSdk], ids=["plain", "named"])
    def test_starting_over_makes_a_new_run_and_leaves_the_earlier_one_whole(
        self, logger_class: type[BaseLogger]
    ) -> None:
        trainings: list[tuple[str, int, int, Ending]] = [("run~1", 1, 5, "failed"), ("run", 2, 3, "finished")]
        for _, value, length, status in trainings:
            logger = self._rig.logger(logger_class=logger_class, params={"value": value, f"only{value}": value})
            for step in range(1, length + 1):
                logger.log_metrics({"loss": value, f"curve{value}": value}, step)
            logger.close(status=status)
        for run, value, length, status in trainings:
            self._rig.replay(run)
            stored = self._rig.stored(run)
            check_equal(set(stored.scalars), {self._rig.name("loss"), self._rig.name(f"curve{value}")})
            check_equal(self._rig.curve(stored, "loss"), [(step, value) for step in range(1, length + 1)])
            if "params" not in self.lacks:
                found = [stored.params.get(self._rig.name(key)) for key in ("value", "only1", "only2")]
                check_equal([float(param) for param in found if param is not None], [value, value])
            if "status" not in self.lacks:
                check_equal(stored.status, status)

    def test_a_late_evaluation_leaves_the_ending_as_it_was(self) -> None:
        with suppress(ZeroDivisionError), self._rig.logger() as logger:
            for step in (1, 2, 3):
                logger.log_metrics({"loss": 1}, step)
            raise ZeroDivisionError("no batch")
        before = self._rig.stored()
        with suppress(KeyError), self._rig.logger() as logger:
            logger.log_metrics({"score": 0.5}, 3)
            raise KeyError("no such split")
        stored = self._rig.stored()
        check_equal(self._rig.curve(stored, "score"), [(3, 0.5)])
        check_equal((stored.status, stored.failure), (before.status, before.failure))

    def test_two_runs_at_once_stay_apart(self) -> None:
        self._needs("parallel")
        with self._rig.logger("second") as second:
            with self._rig.logger("first") as first:
                first.log_metrics({"loss": 1}, 1)
                second.log_metrics({"loss": 10}, 1)
            second.log_metrics({"loss": 20}, 2)
        check_equal(self._rig.curve(self._rig.stored("first"), "loss"), [(1, 1)])
        check_equal(self._rig.curve(self._rig.stored("second"), "loss"), [(1, 10), (2, 20)])

    def test_the_status_arrives_and_the_latest_counts(self) -> None:
        endings: list[Ending] = ["killed", "failed", "finished"]
        shown = []
        for step, status in enumerate(endings):
            logger = self._rig.logger()
            logger.log_metrics({"loss": 1}, step)
            logger.close(status=status)
            shown.append(self._rig.stored().status)
        self._check_claim("status", shown[0] in ("killed", "failed") and shown[1:] == ["failed", "finished"])
        self._check_claim("killed", shown[0] == "killed")

    def test_every_further_kind_arrives_natively_or_by_its_fallback(self) -> None:
        self._needs("kinds")
        sound = self._root / "sound.wav"
        with wave.open(str(sound), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(range(64)))
        film = self._root / "film.gif"
        PIL.Image.fromarray(PIXELS).save(film)
        with self._rig.logger(notes="some notes") as logger:
            logger.log_summary({"best": 0.75})
            logger.set_axis("loss", "tokens")
            logger.log_image("sample", PIXELS, 1, caption="a caption")
            logger.log_table("answers", [{"question": "<b>a & b</b>", "score": 0.5}], 2)
            logger.log_audio("speech", sound, 3)
            logger.log_video("episode", film, 4)
            session = session_of(logger)
            assert session is not None
            session.recorder.put(SystemMetrics(time.time(), 5, {"system/cpu": 12.5}))
        stored = self._rig.stored()
        if stored.system.get("cpu") != [12.5]:
            check_equal(self._rig.curve(stored, "system/cpu"), [(5, 12.5)])
        check_equal(float(stored.summary.get("best") or stored.params[self._rig.name("summary.best")]), 0.75)
        check_equal(stored.axes.get("loss") or stored.params[self._rig.name("axis.loss")], "tokens")
        texts = [text.encode() for text in [*stored.texts, str(stored.labels)]]
        contents = [*stored.files.values(), *stored.images, *texts]
        for piece in (b"a caption", b"<b>a & b</b>", b"some notes", sound.read_bytes(), film.read_bytes()):
            check(any(piece in content for content in contents), f"the tracker has nothing with {piece[:20]!r}")

    def test_the_source_and_the_reason_for_a_failure_arrive(self) -> None:
        self._needs("source")
        git = {"commit": "c0ffee" + "0" * 34, "branch": "main", "remote": "https://example.org/lab/code.git"}
        facts = Provenance(time.time(), {"script": "train.py", "git": git | {"dirty": False}}, {"host": "private"})
        with suppress(ZeroDivisionError), self._rig.logger(provenance=False) as logger:
            session = session_of(logger)
            assert session is not None
            session.recorder.put(facts)
            logger.log_metrics({"loss": 1}, 1)
            raise ZeroDivisionError("no batch")
        stored = self._rig.stored()
        check_equal({name: stored.source.get(name) for name in ["script", *git]}, {"script": "train.py", **git})
        check("ZeroDivisionError: no batch" in stored.failure, f"the reason for the failure is {stored.failure!r}")
        check("private" not in repr(stored), "the tracker has facts of the host, which were not to be shared")

    def test_the_tracker_can_be_asked_whether_it_has_the_run(self) -> None:
        self._needs("verify")
        with self._rig.logger() as logger:
            logger.log_metrics({"loss": 1}, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TrackhubWarning)
            self._rig.replay(verify=True)
        check_equal([str(item.message) for item in caught if item.category is TrackhubWarning], [])
        check_equal(self._rig.curve(self._rig.stored(), "loss"), [(1, 1)])

    def test_labels_and_their_changes_reach_the_same_run(self) -> None:
        self._needs("labels")
        first: dict[str, Any] = {"name": "first", "group": "g1", "notes": "old", "tags": ["a", "k=v"]}
        with self._rig.logger(**first) as logger:
            logger.log_metrics({"loss": 1}, 1)
        self._check_labels(first)
        change = LabelChange("second", "moved", "g2", "", add_tags=["b"], remove_tags=["a"])
        change_labels(RunFolder(self._root / "run"), change)
        self._rig.replay()
        second = {"name": "second", "project": "moved", "group": "g2", "tags": ["b", "k=v"]}
        self._check_labels(second)
        with self._rig.logger(**first) as logger:
            logger.log_metrics({"loss": 2}, 2)
        self._check_labels(second)
        check_equal(self._rig.curve(self._rig.stored(), "loss"), [(1, 1), (2, 2)])

    def _check_labels(self, expected: dict[str, Any]) -> None:
        stored = self._rig.stored()
        labels = {label: value for label, value in stored.labels.items() if value}
        check_equal(labels | {"tags": sorted(labels.get("tags", ()))}, expected)
        check_equal(stored.texts, [])

    def test_the_random_state_is_left_alone(self) -> None:
        import torch

        def states() -> object:
            return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

        before = states()
        with self._rig.logger() as logger:
            logger.log_params({"lr": 0.1})
            logger.log_metrics({"loss": 1}, 1)
            logger.log_image("sample", PIXELS, 1)
        check(states() == before, "logging drew on, or reseeded, a global random generator")


def _pixels_of(image: bytes) -> NDArray[np.uint8]:
    return np.asarray(PIL.Image.open(io.BytesIO(image)).convert("RGB"))


def _is_spelling_of(found: str, value: object) -> bool:
    """Return whether stored text stands for a param's value. A tracker may have made a float of an integer."""
    return found in (str(value), json.dumps(value), f"{value}.0")
