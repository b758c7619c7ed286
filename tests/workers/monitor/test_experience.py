"""What a worker learns from its fused groups about a sweep's hyperparameters."""

import random

import pytest

from sweepd.protocol.workers import Fusion
from sweepd_workers.monitor.group import Experience


@pytest.mark.parametrize("guilty", [{"smoothing"}, {"smoothing", "scale"}, {"lr"}, set()])
def test_it_ends_up_fixing_just_those_that_reach_the_loss(guilty):
    experience, generator = Experience(), random.Random(0)

    def trial(**fixed):
        values = {name: generator.random() for name in ("lr", "noise", "scale", "smoothing")}
        return Fusion(most=4, measures=True, values=values | fixed, same=[])

    for _ in range(10):
        first = trial()
        fixed = {name: first.values[name] for name in experience.names_to_ask_for(first)}
        others = [trial(**fixed) for _ in range(3)]
        members, unlike = (others, []) if guilty <= fixed.keys() else ([], others)
        experience.learn_names([first, *members], unlike, [first.values["lr"]])

    assert (experience.same, [*experience.doubtful]) == (guilty, [])
