"""Which run comes first, and the answers that a program asks for."""

import json
import math
import os
import pickle
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest

from tests.report.made import make_run
from trackhub import HubLogger, read_run
from trackhub.analysis import parquet
from trackhub.analysis.goals import guess_goals
from trackhub.analysis.watching import DEFAULT_EVENTS, Triggers, Watch
from trackhub.cli.main import main
from trackhub.journal import encoding
from trackhub.journal.folder import CACHE_FOLDER
from trackhub.runs import loading


def record(folder, rows, status="finished", goal=None, **options):
    logger = HubLogger([], run_dir=f"runs/{folder}", provenance=False, **options)
    if goal:
        logger.set_goal(*goal)
    for step, row in enumerate(rows, 1):
        logger.log_metrics(row, step)
    logger.close(status=status)


def answer(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


@pytest.mark.parametrize(
    ("winner", "others"),
    [
        ("rollout/ep_rew_mean:max", "rollout/ep_len_mean train/loss train/value_loss train/explained_variance"),
        ("eval/mean_reward:max", "rollout/ep_rew_mean eval/mean_ep_length train/loss"),
        ("charts/episodic_return:max", "charts/episodic_length losses/value_loss losses/qf1_loss charts/SPS"),
        ("env_runners/episode_return_mean:max", "env_runners/episode_return_max learners/total_loss"),
        ("metrics/mAP50-95(B):max", "metrics/mAP50(B) metrics/recall(B) metrics/precision(B) val/box_loss"),
        ("coco/bbox_mAP:max", "coco/bbox_mAP_50 loss loss_cls"),
        ("train/reward:max", "train/reward_std train/loss train/kl train/frac_reward_zero_std"),
        ("val-core/gsm8k/reward/mean@1:max", "critic/score/mean actor/pg_loss"),
        ("eval/loss:min", "train/loss train/mean_token_accuracy eval/runtime"),
        ("eval/wer:min", "eval/loss train/loss"),
        ("eval_top1:max", "eval_top5 eval_loss train_loss"),
        ("val/acc:max", "test/acc train/acc val/loss val/recall"),
        ("loss/total:min", "lr grad_norm"),
    ],
)
def test_names_put_the_result_first(winner, others):
    assert str(guess_goals([winner.rpartition(":")[0], *others.split()])[0]) == winner


def test_a_recorded_goal_overrules_the_names_and_is_named(capsys):
    record("cheap", [{"cost": 1, "validation/accuracy": 0.1}], goal=("cost", "min"))
    record("dear", [{"cost": 9, "validation/accuracy": 0.9}])
    rows, said = answer(capsys, "compare", "--limit", "1")
    assert ([row["run"] for row in rows], read_run("runs/cheap").goal) == (["cheap"], ("cost", "min"))
    assert "ranking by cost:min, the goal of 1 of 2 run(s), from set_goal" in said
    with HubLogger([]) as logger, pytest.raises(ValueError, match="'min' or 'max'"):
        logger.set_goal("cost", "lowest")


def test_a_nan_behind_a_loss_of_zero_is_divergence_and_one_overflow_is_not(capsys):
    record("broken", [{"train/loss": 1, "train/grad_norm": 1}, {"train/loss": 0, "train/grad_norm": math.nan}])
    record("scaled", [{"train/loss": 1, "train/grad_norm": 1}, {"train/loss": 0.5, "train/grad_norm": math.inf}])
    rows, _ = answer(capsys, "compare")
    assert [(row["run"], row["diverged"]) for row in rows] == [("scaled", False), ("broken", True)]


def test_only_finished_seeds_are_averaged_and_a_diverged_one_counts_against_its_setting(capsys):
    for lr, score in ((1, 0.99), (2, 0.9), (3, 0.8)):
        record(f"{lr}-a", [{"accuracy": score, "loss": 1}], params={"lr": lr, "seed": 1})
    record("1-b", [{"accuracy": 0.99, "loss": math.nan}], params={"lr": 1, "seed": 2})
    record("2-b", [{"accuracy": 0.1, "loss": 1}], "killed", params={"lr": 2, "seed": 2})
    groups, _ = answer(capsys, "compare", "--over", "seed")
    means = [(group["params"]["lr"], group["metrics"][0]["mean"]) for group in groups]
    assert means == [(2, 0.9), (3, 0.8), (1, 0.99)]


def trunk_of_yesterday():
    with HubLogger([], run_dir="runs/trunk", provenance=False) as logger:
        for step, loss in enumerate([3, 1, 2], 1):
            logger.log_metrics({"loss": loss, "accuracy": 0.5}, step, time=time.time() - 86_400 + step)
        return logger.state_dict()


def test_forks_are_judged_by_what_they_have_logged_themselves(capsys):
    mark = trunk_of_yesterday()
    for name, losses in {"a": [1.8, 1.9], "b": [1.6, 1.4], "c": [math.nan]}.items():
        with HubLogger([], run_dir=f"runs/{name}", provenance=False) as logger:
            logger.load_state_dict(mark)
            for step, loss in enumerate(losses, 4):
                logger.log_metrics({"loss": loss}, step)
    shutil.copytree("runs/trunk", "runs/copy")
    with HubLogger([], run_dir="runs/copy", name="copy", provenance=False) as logger:
        logger.load_state_dict(mark)
        with pickle.loads(pickle.dumps(logger)) as guest:
            guest.log_metrics({"loss": 1.5}, 4)
    expected = [("trunk", 1, 2), ("b", 1.4, 5), ("copy", 1.5, 4), ("a", 1.8, 4), ("c", None, None)]
    for _ in range(2):
        rows, _ = answer(capsys, "compare", "--metric", "loss:min", "--metric", "accuracy:max")
        assert [(row["run"], row["metrics"][0]["value"], row["metrics"][0]["step"]) for row in rows] == expected
        assert {row["metrics"][1]["value"] for row in rows} == {0.5}
        for cache in Path("runs").glob(f"*/{CACHE_FOLDER}"):
            shutil.rmtree(cache)


def test_watch_takes_neither_a_forks_silence_nor_its_pace_from_the_parent():
    mark = trunk_of_yesterday()
    with HubLogger([], run_dir="runs/fork", provenance=False) as logger:
        logger.load_state_dict(mark)
        logger.flush()
        watch, now = Watch(["runs/fork"], Triggers.parse([DEFAULT_EVENTS])), time.time()
        assert watch.look() == []
        for step in 4, 5:
            logger.log_metrics({"loss": 1}, step, time=now + step / 2)
            logger.flush()
            watch.look()
        assert [run.pace for run in watch.runs.values()] == [pytest.approx(2)]


def test_watch_reports_what_happened_between_two_looks_once_and_no_stall_from_a_slow_clock():
    logger = HubLogger([], run_dir="runs/job", provenance=False)
    logger.log_metrics({"loss": 1}, 1, time=time.time() - 9000)
    logger.flush()
    watch = Watch(["runs/job"], Triggers.parse([DEFAULT_EVENTS]))
    assert watch.look() == []
    logger.log_metrics({"loss": math.nan}, 2)
    logger.close(status="failed")
    with HubLogger([], run_dir="runs/job", provenance=False) as logger:
        logger.rewind(1)
        logger.log_metrics({"loss": 0.5}, 2)
    record("job", [{"loss": 1}, {"loss": 3}], "failed")
    record("job", [{"loss": 1}, {"loss": 2}], "killed")
    events = [(event.run, event.event) for event in watch.look()]
    assert events[:3] == [("job~1", "nan"), ("job~1", "failed"), ("job~1", "finished")]
    assert (events[3:], watch.look()) == ([("job~2", "failed"), ("job", "killed")], [])


def test_watch_hears_a_guest_whose_owner_is_silent():
    with HubLogger([], run_dir="runs/job", provenance=False) as logger:
        logger.flush()
        os.utime("runs/job/journal/0001.jsonl", (0, time.time() - 9000))
        with pickle.loads(pickle.dumps(logger)) as guest:
            guest.log_metrics({"loss": math.nan}, 3)
        events = Watch(["runs"], Triggers.parse([DEFAULT_EVENTS])).look()
    assert [(event.event, event.step) for event in events] == [("nan", 3)]


def test_show_finds_a_run_by_name_and_lists_its_curves(capsys):
    record("0001", [{"loss": 0.5, "speed": 3}, {"loss": math.nan, "speed": 4}], name="baseline")
    record("0002", [])
    shown, _ = answer(capsys, "show", "baseline")
    last, best = {"value": "nan", "step": 2}, {"value": 0.5, "step": 1}
    assert shown["metrics"]["loss"] == {"points": 2, "last": last, "best": best, "mode": "min"}
    assert main(["show", "baseline"]) == 0 and "last nan at step 2, best 0.5 at step 1" in capsys.readouterr().out
    assert main(["show", "baselin"]) == 2 and "baseline" in capsys.readouterr().err
    assert [run["name"] for run in answer(capsys, "ls", "--limit", "1")[0]] == ["0002"]


def test_bins_and_parquet_hold_what_numpy_gives():
    values = np.random.default_rng(0).normal(size=100)
    record("a", [{"loss": value} for value in values], params={"lr": 0.1, "mixed": 1, "LR": True}, tags=["x"])
    record("b", [{"loss": -math.inf}], params={"lr": 1, "mixed": [1]})
    assert main(["export", "runs", "-o", "all.parquet"]) == main(["export", "runs/a", "--bins=4", "-o", "4.csv"]) == 0
    points, runs, bins = (*map(pandas.read_parquet, ("all.parquet", "all.runs.parquet")), pandas.read_csv("4.csv"))
    assert points["value"].tolist() == [*values, -math.inf] and points["run"].tolist() == ["a"] * 100 + ["b"]
    assert (runs["params.lr"].tolist(), runs["params.mixed"].tolist()) == ([0.1, 1], ["1", "[1]"])
    quarters = values.reshape(4, 25)
    expected = [[25, 50, 75, 100], quarters.mean(1), quarters.min(1), quarters.max(1), [25] * 4]
    assert np.allclose(bins[["step", "value", "min", "max", "points"]].T, expected)


def test_duckdb_reads_and_joins_the_parquet_files_as_they_are():
    duckdb = pytest.importorskip("duckdb")
    record("a", [{"loss": 2, "é": math.nan}, {"loss": 1}], params={"o.lr": 0.1, "LR": "x", "lr": 3}, tags=["t"])
    record("b", [{"loss": -math.inf}], "failed", params={"o.lr": 1})
    assert main(["export", "runs", "-o", "p.parquet"]) == 0
    query = """
        select run, status, "params.o.lr", tags, min(value), arg_min(points.step, value), count(*)
        from 'p.parquet' as points join 'p.runs.parquet' as runs using (run)
        where key = 'loss' group by all order by run
    """
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        rows = database.sql(query).fetchall()
        assert database.sql("select key from 'p.parquet' where isnan(value)").fetchall() == [("é",)]
    assert rows == [("a", "finished", 0.1, ["t"], 1, 2, 2), ("b", "failed", 1, [], -math.inf, 1, 1)]


@pytest.mark.parametrize("flags", ["-o p.parquet", "-o p.csv --bins 1"])
def test_an_export_takes_no_more_memory_for_more_points(monkeypatch, flags):
    monkeypatch.setattr(encoding, "POINTS_PER_LINE", 5000)
    monkeypatch.setattr(parquet, "ROWS_PER_GROUP", 50_000)
    monkeypatch.setattr(loading, "POINTS_AT_ONCE", 250_000)
    peaks = []
    for keys in 1, 100, 400:
        make_run(f"runs/{keys}", dict.fromkeys(map(str, range(keys)), [0.5] * 2500))
        assert main(["ls", f"runs/{keys}"]) == 0
        tracemalloc.start()
        assert main(["export", f"runs/{keys}", *flags.split()]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]
    points = len(pandas.read_parquet("p.parquet")) if "parquet" in flags else pandas.read_csv("p.csv")["points"].sum()
    assert points == 1_000_000


def test_deep_brackets_are_refused_and_the_version_is_printed(capsys):
    record("a", [], params={"lr": 1})
    assert main(["ls", "--where", "(" * 190 + "lr=1" + ")" * 190]) == 2
    assert main(["--version"]) == 0 and capsys.readouterr().out.startswith("trackhub 0.")
