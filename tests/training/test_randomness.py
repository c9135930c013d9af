import random

import numpy as np
import pytest
import torch

from trackhub import keep_random_state, manual_seed
from trackhub.training.deterministic.randomness import derive_seed


def draws(device="cpu"):
    return random.random(), np.random.normal(), torch.rand((), device=device).item()


def test_manual_seed_is_the_three_usual_calls():
    random.seed(3), np.random.seed(3), torch.manual_seed(3)
    usual = draws()
    manual_seed(3)
    assert draws() == usual


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_keep_random_state_returns_the_result_and_hides_draws_even_after_an_error(device):
    @keep_random_state
    def reseed_and_divide(divisor):
        manual_seed(99)
        draws(device)
        return 1 / divisor

    manual_seed(1)
    undisturbed = [draws(device), draws(device)]
    manual_seed(1)
    first = draws(device)
    assert reseed_and_divide(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        reseed_and_divide(0)
    assert [first, draws(device)] == undisturbed


def test_derived_seeds_are_those_that_stored_checkpoints_rely_on():
    assert derive_seed(1, "step", 2) == 37325585474925473
