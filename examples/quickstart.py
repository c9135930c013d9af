"""Train a small CNN on scikit-learn's digits, tracked in a run folder and in TensorBoard."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import trackhub

config = {"lr": 3e-3, "batch_size": 32, "epochs": 15, "seed": 0}
torch.manual_seed(config["seed"])

digits = load_digits()
dataset = TensorDataset(torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target))
train_set, val_set = random_split(dataset, [0.8, 0.2])

model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
)
optimizer, loss = torch.optim.Adam(model.parameters(), config["lr"]), nn.CrossEntropyLoss()

trainer = trackhub.create_supervised_trainer(model, optimizer, loss)
evaluator = trackhub.create_supervised_evaluator(model, {"accuracy": trackhub.Accuracy(), "loss": trackhub.Loss(loss)})
trainer.add_event_handler(trackhub.Events.EPOCH_COMPLETED, lambda: evaluator.run(DataLoader(val_set, 256)))
trackhub.ProgressBar().attach(trainer, output_transform=lambda loss: {"loss": loss})

with trackhub.setup_logging(trainer, optimizer, evaluator, 5, backends=["tensorboard"], params=config) as logger:
    trainer.run(DataLoader(train_set, config["batch_size"], shuffle=True), max_epochs=config["epochs"])

trackhub.write_report(logger.run_dir, logger.run_dir / "report.html")
print(f"Validation accuracy: {evaluator.state.metrics['accuracy']:.1%}")
print(f"Run folder: {logger.run_dir}")
print(f"See the curves in {logger.run_dir / 'report.html'}, or with: tensorboard --logdir runs")
