"""Train on several ranks, with NCCL on GPUs and gloo without, and no rank checks anywhere.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Stop it whenever you like: the same command goes on from the last checkpoint, in the same run.
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackhub
from trackhub import Events

FOLDER = "runs/distributed"


def loader(size, seed):
    """Points in 16 dimensions, labelled by the largest of their first four coordinates."""
    points = torch.randn(size, 16, generator=torch.Generator().manual_seed(seed))
    dataset = TensorDataset(points, points[:, :4].argmax(1))
    return DataLoader(dataset, 32, sampler=DistributedSampler(dataset), pin_memory=torch.cuda.is_available())


def name_loss(loss):
    return {"loss": loss}


def main():
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    else:
        device, backend = torch.device("cpu"), "gloo"
    logger = trackhub.TensorboardLogger(None, run_dir=f"{FOLDER}/run")
    torch.distributed.init_process_group(backend)

    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    trainer = trackhub.create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), device)
    evaluator = trackhub.create_supervised_evaluator(model, {"accuracy": trackhub.Accuracy()}, device)
    validation = loader(1024, seed=1)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))

    trackhub.setup_common_training_handlers(
        trainer,
        to_save={"model": model, "optimizer": optimizer},
        output_path=f"{FOLDER}/checkpoints",
        output_names=["loss"],
        log_every_iters=1,
        save_event=Events.EPOCH_COMPLETED,
        resume_from="auto",
    )
    with logger:
        step = trackhub.global_step_from_engine(trainer, Events.ITERATION_COMPLETED)
        logger.attach_output_handler(trainer, Events.ITERATION_COMPLETED, "training", output_transform=name_loss)
        logger.attach_output_handler(evaluator, Events.COMPLETED, "validation", "all", global_step_transform=step)
        trainer.run(loader(4096, seed=0), max_epochs=3)

    accuracy = evaluator.run(validation).metrics["accuracy"]
    trackhub.ProgressBar().log_message(f"Accuracy {accuracy:.1%}. The curves: tensorboard --logdir {FOLDER}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
