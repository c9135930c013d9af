"""A language model with its runs and checkpoints in a bucket. Any command may run on a new machine.

    python decays.py text.txt s3://lab/lm/trunk --lr 1e30    # diverges after its warm-up
    python decays.py text.txt s3://lab/lm/trunk --resume s3://lab/lm/trunk/checkpoints/training_checkpoint_4.pt
    for decay in linear cosine sqrt; do
        python decays.py text.txt s3://lab/lm/$decay --decay $decay --steps 12 \
            --resume s3://lab/lm/trunk/checkpoints/training_checkpoint_8.pt
    done
    trackhub compare s3://lab/lm --metric validation/loss:last
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trackhub
from trackhub import Events

WARM_UP, TRUNK = 4, 8
DECAYS = {
    "none": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("run")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--lr", type=float, default=4e-4)
parser.add_argument("--decay", choices=DECAYS, default="none")
parser.add_argument("--steps", type=int, default=TRUNK)
parser.add_argument("--resume", default="auto")
args = parser.parse_args()

trackhub.manual_seed(0)
tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), return_tensors="pt").input_ids[0]
held_out, *batches = tokens.unfold(0, 32, 32).split(2)
model = AutoModelForCausalLM.from_pretrained(args.model)
optimizer = torch.optim.SGD(model.parameters())


def set_rate(engine):
    step = engine.state.iteration
    done = max(step - TRUNK, 0) / (args.steps - TRUNK + 1)
    optimizer.param_groups[0]["lr"] = 1e-4 * step if step <= WARM_UP else args.lr * DECAYS[args.decay](done)


def train(engine, batch):
    loss = model.train()(batch, labels=batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def validate(engine):
    logger.log_metrics({"validation/loss": model.eval()(held_out, labels=held_out).loss}, engine.state.iteration)


trainer = trackhub.DeterministicEngine(train)
trainer.add_event_handler(Events.ITERATION_STARTED, set_rate)
trainer.add_event_handler(Events.ITERATION_COMPLETED(every=4), validate)
params = {"model": args.model, "lr": args.lr, "decay": args.decay}
with trackhub.setup_logging(trainer, optimizer, run_dir=args.run, params=params) as logger:
    trackhub.setup_common_training_handlers(
        trainer,
        to_save={"model": model, "optimizer": optimizer},
        output_path=f"{args.run}/checkpoints",
        save_every_iters=4,
        n_saved=2,
        resume_from=args.resume,
        with_pbars=False,
    )
    trainer.run(batches, max_iters=args.steps)
