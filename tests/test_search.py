import itertools
import json
import math
from dataclasses import dataclass, field

import pytest

from sweepd import SweepSpec
from sweepd_api.search import judge, rung_values, suggest

MIXED = {
    "lr": {"min": 1e-5, "max": 1, "log": True},
    "width": {"min": 8, "max": 512, "log": True},
    "dropout": {"min": 0, "max": 0.5, "step": 0.1},
    "clip": [None, 1.0, 0.5],
    "odd": [True, 1, "1", [1], {"a": 1}],
    "fixed": "x",
}


@dataclass
class Past:
    state: str = "completed"
    value: float | None = 1.0
    params: dict = field(default_factory=dict)
    rungs: list = field(default_factory=list)
    number: int = field(default_factory=itertools.count().__next__)


def spec(parameters=None, **keys):
    return SweepSpec(run="m:f", parameters=parameters or {"x": [1]}, **keys)


def play(sweep, outcome=lambda params: ("completed", 1.0)):
    past = []
    for _ in range(sweep.max_trials):
        params = json.loads(json.dumps(suggest(sweep, past)))
        past.append(Past(*outcome(params), params))
    return past


def settings(past):
    return [json.dumps(trial.params) for trial in past]


@pytest.mark.parametrize("search", ["grid", "auto"])
def test_a_grid_has_each_cell_once_in_the_order_written(search):
    parameters = {"b": [True, 1, None], "a": {"min": 0.1, "max": 0.3, "step": 0.1}, "c": 5}
    cells = itertools.product([True, 1, None], [0.1, 0.2, 0.3], [5])
    assert settings(play(spec(parameters, search=search))) == [
        json.dumps(dict(zip("bac", cell, strict=True))) for cell in cells
    ]


@pytest.mark.parametrize("search", ["auto", "random", "sobol", "tpe"])
def test_suggestions_stay_in_the_space_and_repeat_with_the_seed(search):
    def run(seed):
        return play(spec(MIXED, search=search, seed=seed, budget={"trials": 20}), lambda p: ("completed", p["lr"]))

    past = run(0)
    assert settings(past) == settings(run(0)) != settings(run(1))
    assert len(set(settings(past))) == 20
    for params in (trial.params for trial in past):
        assert list(params) == list(MIXED)
        assert 1e-5 <= params["lr"] <= 1
        assert type(params["width"]) is int
        assert 8 <= params["width"] <= 512
        assert params["dropout"] in (0, 0.1, 0.2, 0.3, 0.4, 0.5)
        assert params["clip"] in MIXED["clip"]
        assert json.dumps(params["odd"]) in map(json.dumps, MIXED["odd"])


def test_sobol_points_cover_the_range_evenly():
    past = play(spec({"x": {"min": 1, "max": 1e8, "log": True}}, search="sobol", budget={"trials": 8}))
    assert sorted(int(math.log10(trial.params["x"])) for trial in past) == list(range(8))


def test_auto_never_runs_a_setting_twice():
    sweep = spec({"a": [1, 2, 3, 4, 5, 6], "b": ["p", "q", "r", "s"]}, budget={"trials": 23})
    assert len(set(settings(play(sweep, lambda params: ("completed", params["a"]))))) == 23


@pytest.mark.parametrize("search", ["auto", "tpe"])
@pytest.mark.parametrize("death", ["nan", "diverged", "oom"])
def test_the_search_steers_off_a_region_that_kills_trials(search, death):
    def outcome(params):  # the doomed trials even look best, as a high rate does early on
        return (death, -1.0) if params["lr"] > 1e-2 else ("pruned", abs(math.log10(params["lr"] / 1e-3)))

    late = []
    for seed in range(3):
        late += play(spec({"lr": MIXED["lr"]}, search=search, seed=seed, budget={"trials": 40}), outcome)[20:]
    assert sum(trial.state == death for trial in late) / len(late) <= 0.15  # at random, 0.4


@pytest.mark.parametrize(("goal", "end"), [("minimize", 0), ("maximize", 10)])
def test_the_search_follows_the_goal(goal, end):
    sweep = spec({"x": {"min": 0.0, "max": 10}}, metric={"name": "m", "goal": goal}, budget={"trials": 30})
    late = sorted(abs(trial.params["x"] - end) for trial in play(sweep, lambda p: ("completed", p["x"]))[20:])
    assert late[5] < 2


def test_while_everything_dies_the_search_keeps_exploring():
    parameters = {"lr": MIXED["lr"]}
    assert settings(play(spec(parameters), lambda p: ("nan", None))) == settings(play(spec(parameters, search="sobol")))


def test_lost_and_cancelled_trials_tell_the_sampler_nothing():
    sweep = spec({"lr": MIXED["lr"]}, budget={"trials": 15})
    past = play(sweep, lambda params: ("completed", params["lr"]))
    endings = [[Past(state, value, {"lr": lr})] for state, value, lr in [("lost", 0.0, 1e-5), ("cancelled", None, 1.0)]]
    assert suggest(sweep, past + endings[0]) == suggest(sweep, past + endings[1])


@pytest.mark.parametrize(("summary", "values"), [("last", [5, 4]), ("best", [5, 2])])
def test_rung_values_are_the_trials_value_as_it_gets_there(summary, values):
    curve = [(0.05, 9), (0.2, 5), (0.3, 2), (0.4, 4), (1.0, 1)]
    assert rung_values(spec(metric={"summary": summary}), curve) == values


def rivals(*values, state="completed"):
    return [Past(state, value, rungs=[value, value]) for value in values]


@pytest.mark.parametrize(
    ("pruner", "own", "others", "pruned"),
    [
        ("auto", [9], rivals(1, 2), False),
        ("auto", [9], rivals(1, 2, 3), True),
        ("auto", [1], rivals(1, 1, 1), False),
        ("auto", [1.5], rivals(1, 2, 3, 4, 5), False),
        ("auto", [2.5], rivals(1, 2, 3, 4, 5), True),
        ("auto", [9, 0.5], rivals(1, 2, 3), False),
        ("auto", [0.5, 9], rivals(1, 2, 3), True),
        ("auto", [9], rivals(1, 2, 3, state="diverged"), False),
        ("auto", [], rivals(1, 2, 3), False),
        ("asha", [9], rivals(1), True),
        ("asha", [9], [], False),
        ("median", [3.5], rivals(1, 2, 3, 4, 5), True),
        ("median", [2.5], rivals(1, 2, 3, 4, 5), False),
        ("median", [9], rivals(1, 2, 3, 4), False),
        ("none", [9], rivals(1, 2, 3, 4, 5), False),
    ],
)
@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_an_outranked_trial_is_pruned(pruner, own, others, pruned, goal, sign):
    others = [Past(other.state, sign * other.value, rungs=[sign * value for value in other.rungs]) for other in others]
    verdict = judge(spec(pruner=pruner, metric={"goal": goal}), [sign * value for value in own], {}, others)
    assert (verdict and verdict.state) == ("pruned" if pruned else None)


def test_the_reason_gives_the_place_and_the_rank():
    others = rivals(2, 1, 3)
    reason = judge(spec(), [0.5, 2.5], {}, others).reason
    assert reason.endswith(f"trial {others[1].number}, which had 1.")
    assert reason.startswith("At 33% of training its `val_loss` of 2.5 ranked 3 of 4;")


@pytest.mark.parametrize(
    ("pruner", "state"), [("auto", "diverged"), ("asha", "diverged"), ("median", "diverged"), ("none", None)]
)
def test_even_the_first_trial_can_diverge(pruner, state):
    verdict = judge(spec(pruner=pruner), [], {"loss": [1, 1e5, 1e6, 1e6, 1e7]}, [])
    assert (verdict and verdict.state) == state


def test_a_trial_outranked_in_mid_blow_up_is_called_diverged():
    assert judge(spec(), [1e6], {"val_loss": [1, 1e5, 1e6]}, rivals(1, 2, 3)).state == "diverged"
    assert judge(spec(), [1e6], {"val_loss": [1, 1, 1e6]}, rivals(1, 2, 3)).state == "pruned"  # may be a spike
    assert judge(spec(), [1e6], {"val_loss": [1, 1e5, 1e6]}, []) is None
