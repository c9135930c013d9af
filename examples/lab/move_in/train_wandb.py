"""A W&B script in which only the import line has changed."""

import torch

from trackhub.compat import wandb  # was: import wandb

run = wandb.init(project="vision", name="baseline", config={"lr": 0.1, "epochs": 3}, tags=["first"])
run.define_metric("val/accuracy", step_metric="epoch", summary="max")

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x[:, :2].argmax(1)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=wandb.config.lr)

for epoch in range(wandb.config.epochs):
    for inputs, labels in zip(x[8:].split(8), y[8:].split(8), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        wandb.log({"train/loss": loss})
    predicted = model(x[:8]).argmax(1)
    wandb.log({"epoch": epoch, "val/accuracy": (predicted == y[:8]).float().mean()})

wandb.log({"predictions": wandb.Table(["label", "predicted"], torch.stack([y[:8], predicted], 1).tolist())})
wandb.finish()
