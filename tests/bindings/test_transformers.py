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
