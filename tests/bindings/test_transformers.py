import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

import trackhub
from tests.bindings.shared import ToDevice, curves, setup, steps
from tests.stand_in import OnDevice, reads_on_this_thread
from trackhub.testing import BindingContract, TrainingTask


def arguments(folder, **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    return TrainingArguments(str(folder), **{**quiet, "per_device_train_batch_size": 2, **options})


class Model(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task = task

    def forward(self, labels):
        return {"loss": self.task(labels)}


def make_engine(task, **options):
    rows = [{"labels": row} for row in task.batches.dataset]
    settings = arguments(task.folder, num_train_epochs=task.epochs, save_strategy="epoch", **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(task.optimizer, lambda step: 1 / (step + 1))
    return Trainer(Model(task), settings, train_dataset=rows, eval_dataset=rows, optimizers=(task.optimizer, scheduler))


class TestTransformers(BindingContract):
    make_engine = staticmethod(make_engine)

    def train(self, engine, task):
        engine.train()

    def evaluate(self, engine, task):
        engine.evaluate()

    def resume(self, engine, task):
        engine.train(resume_from_checkpoint=True)


ROWS = [{"input_ids": [1 + index % 2] * 4, "labels": index % 2} for index in range(16)]


def bert(eval_dataset=None, **options):
    config = BertConfig(vocab_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    return Trainer(
        BertForSequenceClassification(config),
        arguments("out", num_train_epochs=2, gradient_accumulation_steps=2, **options),
        train_dataset=ROWS,
        eval_dataset=eval_dataset,
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
    )


def history(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_logs_evaluations_and_arguments_of_a_real_model():
    trainer = bert({"a": ROWS, "b": ROWS[:2]}, logging_steps=2, eval_strategy="epoch", hub_token="made-up-token")
    with setup(trainer):
        trainer.train()
        trainer.predict(ROWS)
    found, run = curves(), trackhub.read_run("run")
    assert found["training/metrics/loss"] == history(trainer, "loss")
    assert found["training/grad_norm"] == history(trainer, "grad_norm")
    assert found["validation/b/accuracy"] == history(trainer, "eval_b_accuracy")
    assert list(found["validation/a/loss"]) == [4, 8]
    assert list(found["test/loss"]) == list(found["training/train_runtime"]) == [8]
    for step, mean in history(trainer, "loss").items():
        assert (found["training/loss"][step - 1] + found["training/loss"][step]) / 2 == pytest.approx(mean)
        assert found["lr/group_1"][step] == history(trainer, "learning_rate")[step]
    assert (run.params["gradient_accumulation_steps"], run.params["model.hidden_size"]) == (2, 8)
    assert "made-up-token" not in str(run.params)


def test_a_resume_inside_an_epoch():
    bert(save_strategy="steps", save_steps=6).train()
    trainer = bert()
    with setup(trainer) as logger:
        logger.attach_output_handler(trainer, trackhub.Events.ITERATION_COMPLETED, "at", state_attributes=["epoch"])
        trainer.train("out/checkpoint-6")
    assert steps()["training/loss"] == [7, 8]
    assert curves()["at/epoch"] == {7: 2, 8: 2}


def test_a_set_up_after_training_evaluates_at_the_last_step():
    (trainer := bert(ROWS)).train()
    with setup(trainer):
        trainer.evaluate()
    assert steps()["validation/loss"] == [8]


def test_no_read_of_the_device_is_added(tmp_path):
    def on_device(task):
        class MoveTheSum(TrainerCallback):
            def on_train_begin(self, *_, **__):
                trainer._tr_loss = OnDevice(trainer._tr_loss)

        task.register_forward_hook(lambda module, batch, loss: ToDevice.apply(loss))
        trainer = make_engine(task)
        trainer.add_callback(MoveTheSum())
        return trainer

    def count_reads(trainer):
        before = reads_on_this_thread()
        trainer.train()
        return reads_on_this_thread() - before

    their_own, trainer = count_reads(on_device(TrainingTask(tmp_path))), on_device(task := TrainingTask(tmp_path))
    with setup(trainer):
        assert count_reads(trainer) == their_own
    assert list(curves()["training/loss"].values()) == task.losses


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_a_baseline_and_a_resume_inside_an_epoch_keep_exactly_what_came_before():
    for checkpoint, tag in ((None, "first"), ("out/checkpoint-6", "second")):
        trainer = bert(ROWS, save_strategy="steps", save_steps=6, eval_strategy="epoch")
        with setup(trainer) as logger:
            logger.attach_output_handler(trainer, trackhub.Events.EPOCH_COMPLETED, tag, state_attributes=["iteration"])
            logger.attach_output_handler(trainer, trackhub.Events.ITERATION_COMPLETED, tag, state_attributes=["epoch"])
            trainer.evaluate()
            trainer.train(checkpoint)
    assert (curves()["first/iteration"], curves()["second/iteration"]) == ({1: 4}, {2: 8})
    assert (steps()["first/epoch"], steps()["validation/loss"]) == ([1, 2, 3, 4, 5, 6], [0, 4, 8])


def test_other_data_and_the_best_model_stay_off_the_validation_curve():
    worst_is_best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = bert(ROWS, eval_strategy="epoch", save_strategy="epoch", learning_rate=0.02, **worst_is_best)
    with setup(trainer):
        trainer.train()
        during_training = history(trainer, "eval_loss")
        best = trainer.evaluate()["eval_loss"]
        with pytest.warns(trackhub.TrackhubWarning, match="metric_key_prefix"):
            held_out = trainer.evaluate(ROWS[:1])["eval_loss"]
        on_training_set = trainer.evaluate(ROWS[:3], metric_key_prefix="train")["train_loss"]
    found = curves()
    assert found["validation/loss"] == during_training and best == during_training[4]
    assert [found[f"{tag}/loss"][8] for tag in ("checkpoint/validation", "other_data", "train")] == [
        best,
        held_out,
        on_training_set,
    ]


def test_figures_that_a_subclass_adds_stay_under_their_set():
    trainer = bert({"a": ROWS, "b": ROWS}, eval_strategy="epoch")
    log = trainer.log

    def log_with_own_figures(logs, *args):
        for name, value in {"a": 1.0, "b": 2.0}.items():
            if f"eval_{name}_loss" in logs:
                logs = {"eval_decode_runtime": value, "eval_accuracy": -value, **logs}
        log(logs, *args)

    trainer.log = log_with_own_figures
    with setup(trainer):
        trainer.train()
    found = curves()
    assert [found[f"validation/{name}/decode_runtime"][8] for name in "ab"] == [1, 2]
    both = [found[f"validation/b/{name}"] for name in ("accuracy", "eval_accuracy")]
    assert both == [history(trainer, "eval_b_accuracy"), {4: -2, 8: -2}]
    assert not [key for key in found if key.startswith("training/eval")]


def test_the_batch_size_that_was_found_is_the_param():
    trainer, sizes = bert(per_device_train_batch_size=8, auto_find_batch_size=True), []

    def run_out_of_memory(module, args, inputs):
        sizes.append(len(inputs["labels"]))
        if sizes[-1] > 6:
            raise RuntimeError("CUDA out of memory.")

    trainer.model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    with setup(trainer):
        trainer.train()
    run = trackhub.read_run("run")
    assert (run.status, run.params["per_device_train_batch_size"]) == ("finished", max(set(sizes) & set(range(7))))


@pytest.mark.parametrize(("given", "name"), [(None, "from the arguments"), ("mine", "mine")])
def test_run_name_names_a_run_that_has_no_name(given, name):
    setup(bert(run_name="from the arguments"), name=given).close()
    assert trackhub.read_run("run").name == name


def test_each_model_of_a_search_is_a_run():
    model = bert().model
    trainer = Trainer(model_init=lambda: type(model)(model.config), args=arguments("out"), train_dataset=ROWS[:2])
    with setup(trainer):
        for rate in (0.5, 0.25):
            trainer.args.learning_rate = rate
            trainer.train()
    for folder, rate in (("run~1", 0.5), ("run", 0.25)):
        run = trackhub.read_run(folder)
        assert (run.status, run.params["learning_rate"]) == ("finished", rate)
        assert run.scalars["training/loss"].steps.tolist() == [1, 2, 3]


@pytest.mark.parametrize(("strategy", "expected"), [("steps", [1, 4, 8]), ("epoch", [1, 8])])
def test_the_trainers_own_interval_counts_if_it_is_shorter(monkeypatch, tmp_path, strategy, expected):
    monkeypatch.setattr("trackhub.loggers.setup.schedule.FIRST_ITERATIONS", 1)
    monkeypatch.setattr("trackhub.loggers.setup.schedule.monotonic", lambda: 0)
    trainer = make_engine(TrainingTask(tmp_path), max_steps=8, logging_steps=0.5, logging_strategy=strategy)
    with trackhub.setup_logging(trainer, run_dir="run"):
        trainer.train()
    assert trackhub.read_run("run").scalars["training/loss"].steps.tolist() == expected
