"""Transformers' Trainer. Set TRACKHUB_BACKENDS=tensorboard, say, to deliver to a tracker."""

from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import trackhub

rows = [{"input_ids": [1 + index % 2] * 4, "labels": index % 2} for index in range(64)]
config = BertConfig(vocab_size=4, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
arguments = TrainingArguments("bert", learning_rate=0.02, eval_strategy="epoch", save_strategy="no", report_to="none")
trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows, eval_dataset=rows)

with trackhub.setup_logging(trainer, log_every_iters=4) as logger:
    trainer.train()

print({key: round(curve.values[-1].item(), 3) for key, curve in trackhub.read_run(logger.run_dir).scalars.items()})
