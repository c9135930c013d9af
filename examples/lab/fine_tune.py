"""Fine-tune a small language model with Transformers, with its loss against tokens and a table of samples.

    python fine_tune.py notes.txt

Kill it and run the same command again: training goes on from the last checkpoint, and so does the run.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import trackhub

BLOCK_LENGTH = 32
PROMPTS = ["The run", "A tracker"]


class Samples(TrainerCallback):
    """Logs what the model writes at each evaluation."""

    def __init__(self, logger, tokenizer):
        self.logger = logger
        self.tokenizer = tokenizer

    def on_evaluate(self, args, state, control, model, **_):
        rows = []
        for prompt in PROMPTS:
            inputs = self.tokenizer(prompt, return_tensors="pt").to(model.device)
            (tokens,) = model.generate(**inputs, max_new_tokens=8, pad_token_id=self.tokenizer.eos_token_id)
            rows.append({"prompt": prompt, "text": self.tokenizer.decode(tokens)})
        self.logger.log_table("samples", rows, state.global_step)


def blocks_of(text, tokenizer):
    tokens = tokenizer(text, verbose=False)["input_ids"]
    blocks = [tokens[start : start + BLOCK_LENGTH] for start in range(0, len(tokens) - BLOCK_LENGTH, BLOCK_LENGTH)]
    return [{"input_ids": block, "labels": block} for block in blocks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file to train on")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    blocks = blocks_of(options.text.read_text("utf-8"), tokenizer)
    arguments = TrainingArguments(
        "checkpoints",
        max_steps=options.steps,
        per_device_train_batch_size=2,
        logging_steps=1,  # The trainer counts tokens only in its own logs, and each loss needs its count.
        eval_strategy="steps",
        eval_steps=2,
        save_steps=4,
        save_total_limit=1,
        include_num_input_tokens_seen="all",
        report_to="none",
    )
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(model, arguments, train_dataset=blocks[2:], eval_dataset=blocks[:2])

    with trackhub.setup_logging(trainer, log_every_iters=1, run_dir="runs/fine-tune") as logger:
        logger.set_axis("*/loss", "training/num_input_tokens_seen")
        trainer.add_callback(Samples(logger, tokenizer))
        trainer.train(resume_from_checkpoint=get_last_checkpoint("checkpoints"))


if __name__ == "__main__":
    main()
