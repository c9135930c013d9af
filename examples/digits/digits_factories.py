"""The data and the network that options.yaml names.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, UCI Machine
Learning Repository): 1,797 images of 8 by 8 pixels. It needs no download.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def dataset(split):
    """Every fifth image is for validation, and the others are for training."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    held_out = torch.arange(len(labels)) % 5 == 0
    chosen = {"train": ~held_out, "val": held_out}[split]
    return TensorDataset(images[chosen], labels[chosen])


def network(channels: int, dropout: float):
    return nn.Sequential(
        nn.Conv2d(1, channels, 3, padding=1),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(16 * channels, 10),
    )
