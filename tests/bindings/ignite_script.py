"""An ordinary ignite script. The test runs it as it is, and then with its imports changed."""

import os

import torch
from ignite.contrib.engines.common import (
    add_early_stopping_by_val_score,
    save_best_model_by_val_score,
    setup_common_training_handlers,
    setup_mlflow_logging,
    setup_tb_logging,
    setup_wandb_logging,
)
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.handlers import global_step_from_engine
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(128, 4)
labels = (inputs.sum(1) > 0).long()
train_loader = DataLoader(TensorDataset(inputs[:96], labels[:96]), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(inputs[96:], labels[96:]), batch_size=16)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
criterion = nn.CrossEntropyLoss()
optimizers = {
    "body": torch.optim.SGD(model[0].parameters(), lr=0.2),
    "head": torch.optim.Adam(model[2].parameters(), lr=0.01),
}


def update(engine, batch):
    model.train()
    model.zero_grad()
    loss = criterion(model(batch[0]), batch[1])
    loss.backward()
    for optimizer in optimizers.values():
        optimizer.step()
    return {"batch_loss": loss.item()}


trainer = Engine(update)
setup_common_training_handlers(
    trainer,
    to_save={"trainer": trainer, "model": model, **optimizers},
    save_every_iters=6,
    output_path="checkpoints",
    lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizers["body"], 0.95),
    output_names=["batch_loss"],
    with_pbars=True,
    log_every_iters=3,
    n_saved=2,
)
evaluators = {
    name: create_supervised_evaluator(model, {"accuracy": Accuracy(), "nll": Loss(criterion)})
    for name in ("train_eval", "validation")
}


@trainer.on(Events.EPOCH_COMPLETED)
def evaluate():
    evaluators["train_eval"].run(train_loader)
    evaluators["validation"].run(val_loader)


save_best_model_by_val_score("best", evaluators["validation"], model, "accuracy", n_saved=2, trainer=trainer)
add_early_stopping_by_val_score(2, evaluators["validation"], trainer, "accuracy")
loggers = [
    setup_tb_logging("tb", trainer, optimizers, evaluators, log_every_iters=3),
    setup_mlflow_logging(trainer, optimizers, evaluators, log_every_iters=3, tracking_uri=os.environ["TRACKING_URI"]),
    setup_wandb_logging(trainer, optimizers, evaluators, log_every_iters=3, project="ported"),
]
loggers[0].attach_output_handler(
    evaluators["validation"],
    Events.COMPLETED,
    tag="by_epoch",
    metric_names=["nll"],
    global_step_transform=global_step_from_engine(trainer),
)
loggers[0].writer.add_scalar("by_hand", 1.0, 5)
loggers[1].log_params({"hidden": 8})

trainer.run(train_loader, max_epochs=30)
for logger in loggers:
    logger.close()
