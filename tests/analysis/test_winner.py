"""Which run comes first, and the answers that a program asks for."""

import json
import math
import time

import numpy as np
import pandas
import pytest

from trackhub import HubLogger, read_run
from trackhub.analysis.goals import guess_goals
from trackhub.analysis.watching import DEFAULT_EVENTS, Triggers, Watch
from trackhub.cli.main import main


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
    record("job", [{"loss": 1}, {"loss": 2}], "killed")
    events = [(event.run, event.event) for event in watch.look()]
    assert events == [("job~1", "nan"), ("job~1", "failed"), ("job~1", "finished"), ("job", "killed")]
    assert watch.look() == []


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


def test_deep_brackets_are_refused_and_the_version_is_printed(capsys):
    record("a", [], params={"lr": 1})
    assert main(["ls", "--where", "(" * 190 + "lr=1" + ")" * 190]) == 2
    assert main(["--version"]) == 0 and capsys.readouterr().out.startswith("trackhub 0.")
