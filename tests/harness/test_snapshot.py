"""Whatever an env holds, the checker can look at it."""

import numpy as np
import pytest
import torch
from cases.small import Plain

import marlspec as ms


def unbound_closure():
    def read():
        return never_set

    return read
    never_set = 1


@pytest.mark.parametrize(
    "make",
    [
        unbound_closure,
        lambda: np.zeros(3, dtype="i1,f4")["f1"],
        lambda: np.zeros(3, dtype=np.longdouble),
        lambda: torch.nn.LazyLinear(2),
        lambda: torch.zeros(3, device="meta"),
    ],
)
def test_an_attribute_that_cannot_be_copied_as_numbers_stops_no_check(make):
    class Holder(Plain):
        def __init__(self):
            super().__init__()
            self.held = make()

    report = ms.diagnose(Holder, steps=3, only=["starts", "alike"])
    assert report.problems == [] and report.facts["alike"].holds is not False
