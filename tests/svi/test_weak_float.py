"""The tensor that stands for a float argument."""

import torch

from ppgen.svi.weak_float import WeakFloat


def test_augmented_assignment_leaves_the_argument_unchanged():
    argument = weight = torch.tensor(3.0, dtype=torch.float64).as_subclass(WeakFloat)
    weight *= 2
    weight **= 2
    weight += torch.ones(2)
    assert argument.item() == 3 and weight.tolist() == [37, 37]
