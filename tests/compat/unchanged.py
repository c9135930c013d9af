"""Small trainings by frameworks that call `wandb` and `SummaryWriter` themselves. Nothing here knows of trackhub."""

import sys

import torch
import wandb


def stable_baselines():
    from stable_baselines3 import PPO
    from wandb.integration.sb3 import WandbCallback

    def learn(folder, callback=None):
        PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, tensorboard_log=folder).learn(192, callback)

    learn("board/agent")
    with wandb.init(id="agent", sync_tensorboard=True):
        learn("synced", WandbCallback(model_save_path="models", gradient_save_freq=1))


def lightning():
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import WandbLogger

    class Net(LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, index):
            self.log("loss", self.weight**2)
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.hparams.rate)

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    for logger in (True, WandbLogger(id="module", project="uncategorized")):
        trainer = Trainer(logger=logger, default_root_dir="board", max_epochs=2, log_every_n_steps=2, **quiet)
        trainer.fit(Net(0.1), torch.utils.data.DataLoader(torch.zeros(4, 1)))
    logger.log_image("sample", [torch.full((3, 2, 2), 200, dtype=torch.uint8)])
    wandb.finish()


def _language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=32, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


OPTIONS = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}


def transformers():
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    arguments = TrainingArguments("board/trainer", report_to=["wandb", "tensorboard"], **OPTIONS)
    with wandb.init(id="trainer"):
        Trainer(_language_model(), arguments, train_dataset=data).train()


def trl():
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    def length(completions, **_):
        return [float(len(completion)) for completion in completions]

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(".abcdefg")}, unk_token="."))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".", pad_token=".")
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4, "bf16": False}
    arguments = GRPOConfig("out", report_to="wandb", log_completions=True, **sizes, **OPTIONS)
    data = Dataset.from_dict({"prompt": ["a b", "c d", "e f"]})
    with wandb.init(id="grpo"):
        GRPOTrainer(_language_model(), length, arguments, train_dataset=data, processing_class=tokenizer).train()


def tensorboardx():
    from tensorboardX import SummaryWriter

    with SummaryWriter(logdir="board/x") as writer:
        for step in range(3):
            writer.add_scalar("loss", step, step, display_name="")
        writer.add_images("images", [torch.ones(3, 2, 2)] * 2, 1, dataformats="CHW")
        writer.add_image_with_boxes("boxes", torch.ones(3, 8, 8), torch.tensor([[1, 1, 4, 4]]), 1)
        writer.add_hparams({"rate": 0.5}, {"best": 2}, name="trial")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
