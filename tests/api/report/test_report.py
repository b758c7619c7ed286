"""The report, on made-up sweeps whose truth is known."""

import contextlib
import math
import random
import shlex

import pytest
from threadpoolctl import threadpool_limits

from holders import Holder, claim, submit
from playing import Clock
from sweepd.findings import Findings, Note, Split
from sweepd.spec.editing import read_assignments
from sweepd_api import sweeps
from sweepd_api.queue import steering
from sweepd_api.report import report
from sweepd_api.store import Store

SPACE = {
    "lr": {"min": 1e-5, "max": 1, "log": True},
    "batch_size": [16, 32, 64, 128],
    "dropout": {"min": 0.1, "max": 0.5},
    "idle": {"min": 0.0, "max": 1},
}


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """As in the server. On such small matrices, further threads only spin."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def store(tmp_path):
    clock = Clock()
    with contextlib.closing(Store(str(tmp_path / "sweeps.db"), clock=clock)) as store:
        store.test_clock = clock
        yield store


def sweep_of(store, outcome, parameters=SPACE, trials=60, **keys):
    """`outcome(params, holder)` gives a value, the name of a death, or that with its reason."""
    sweep = submit(store, parameters=parameters, budget={"trials": trials}, **{"pruner": "none", **keys})
    while assignment := claim(store, sweep).assignment:
        holder = Holder(store, assignment=assignment)
        result = outcome(assignment.params, holder)
        result = (result, "It died.") if isinstance(result, str) else result
        holder.finish(result[0], reason=result[1]) if isinstance(result, tuple) else holder.finish(value=result)
    return report(store, sweep)


def verdicts(found):
    return {each.parameter: each.verdict for each in found.importance}


@pytest.mark.parametrize(
    ("search", "seed"), [("auto", 0), pytest.param("auto", 1, marks=pytest.mark.slow), ("random", 2)]
)
def test_it_finds_the_boundary_the_edge_and_the_hyperparameter_that_does_nothing(store, search, seed):
    noise = random.Random(seed)

    def outcome(params, _):
        if params["lr"] > 1e-2:
            return "nan"
        return math.log10(params["lr"] / 5e-3) ** 2 / 4 - 4 * params["dropout"] + noise.gauss(0, 0.01)

    found = sweep_of(store, outcome, search=search, seed=seed)
    assert verdicts(found) == {
        "lr": "matters",
        "dropout": "matters",
        "idle": "does_not_matter",
        "batch_size": "does_not_matter",
    }
    assert (found.unstable.parameter, found.unstable.side) == ("lr", "above")
    assert 3e-3 < found.unstable.safe <= 1e-2 < found.unstable.fatal < 5e-2
    edges = {(each.parameter, each.kind): each for each in found.edges}
    assert set(edges) == {("dropout", "max"), ("lr", "unstable")} or search == "random"
    for edge in edges.values():
        assert read_assignments(shlex.split(edge.command)[3:], sweeps.read(store, found.id).spec) == edge.changes
        steering.edit(store, found.id, edge.changes)
        assert sweeps.read(store, found.id).state == "running"


@pytest.mark.slow
@pytest.mark.parametrize("search", ["auto", "random"])
def test_it_invents_nothing_on_pure_noise(store, search):
    for seed in range(6):
        noise = random.Random(seed)
        found = sweep_of(
            store,
            lambda *_, noise=noise: "nan" if noise.random() < 0.15 else noise.random(),
            trials=30,
            search=search,
            seed=seed,
        )
        assert (set(verdicts(found).values()), found.unstable, found.edges) == ({"unclear"}, None, [])
        assert "too few, or too noisy" in found.text()
        assert " trials with " not in found.text()


def test_a_category_that_was_only_tried_where_all_is_bad_is_not_called_harmless(store):
    space = {"x": {"min": 0.0, "max": 1}, "optimizer": ["adam", "sgd"]}
    rules = {"constraints": "optimizer == 'adam' or x > 0.9", "search": "random"}
    assert verdicts(sweep_of(store, lambda params, _: params["x"], space, **rules))["optimizer"] == "unclear"


def test_with_few_trials_it_says_so(store):
    found = sweep_of(store, lambda params, _: params["lr"], trials=3)
    assert (set(verdicts(found).values()), found.edges) == ({"unclear"}, [])
    assert "3 trials with a result are too few" in found.text()
    assert "No worker has taken a trial yet" in report(store, submit(store)).text()
    assert "no configuration survived" in sweep_of(store, lambda *_: "nan", trials=12).text()


def test_too_many_categories_are_not_blamed_on_too_few_trials(store):
    found = sweep_of(store, lambda *_: 1.0, {"name": [f"n{number}" for number in range(300)]}, 10, search="random")
    assert chapter(found, "importance") == ["The sweep has too many hyperparameters and categories to tell."]


def test_the_boundary_is_given_for_each_effective_batch_and_clip_norm(store):
    def outcome(params, _):
        return "diverged" if params["lr"] > params["batch_size"] * (0.01 if params["clip_norm"] else 0.001) else 1.0

    space = {"lr": [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3], "batch_size": [16, 64], "clip_norm": [1, None]}
    by = sweep_of(store, outcome, space).unstable.by
    assert by["effective batch"]["16"].fatal < by["effective batch"]["64"].fatal
    assert by["clip norm"]["none"].fatal < by["clip norm"]["1"].fatal


def test_a_batch_that_had_to_be_split_did_not_fit(store):
    def outcome(params, holder):
        if params["batch_size"] > 32:
            holder.report(
                findings=[Findings(split=Split(batch_size=32, accumulation_steps=params["batch_size"] // 32))]
            )
        return -params["batch_size"]

    found = sweep_of(store, outcome, {"batch_size": SPACE["batch_size"]})
    assert (found.out_of_memory.parameter, found.out_of_memory.safe, found.out_of_memory.fatal) == (
        "batch_size",
        32,
        64,
    )
    assert "    batch_size: 32\n    accumulation_steps: 4\n" in found.text()


def test_running_out_of_memory_is_blamed_on_the_hyperparameter_that_causes_it(store):
    space = {"width": [64, 128, 256, 512, 1024, 2048], "batch_size": SPACE["batch_size"]}
    found = sweep_of(store, lambda params, _: "oom" if params["width"] > 512 else 1 / params["width"], space)
    assert (found.out_of_memory.parameter, found.out_of_memory.fatal, found.edges) == ("width", 1024, [])


def test_a_gradient_norm_counts_for_the_steps_that_it_stands_for(store):
    def outcome(params, holder):
        holder.report(*[9.0] * 20, name="grad_norm")
        holder.position = 500
        holder.report(1.0, name="grad_norm")
        return 1.0

    assert sweep_of(store, outcome, {"x": [1]}).clip_norm == 2


def test_it_advises_a_clip_norm_and_the_fastest_split_and_adds_up_the_compute(store):
    def outcome(params, holder):
        holder.report(*[1.0] * 19, 90.0, name="grad_norm", length=20)
        store.test_clock.now += 640 / params["batch_size"]
        return abs(params["batch_size"] * params["accumulation_steps"] - 64) + params["batch_size"] / 1e3

    found = sweep_of(store, outcome, {"batch_size": [16, 32, 64], "accumulation_steps": [1, 2, 4]})
    assert (found.best.params["batch_size"], found.fastest_split) == (16, Split(batch_size=64, accumulation_steps=1))
    assert (found.clip_norm, found.good_values) == (2.0, {"batch_size": [16, 32, 64], "accumulation_steps": [1, 2, 4]})
    assert (found.compute.seconds, found.compute.by_state["completed"].trials) == (210, 9)
    assert "takes 10 s in place of 40 s" in found.text()


def test_what_stopping_early_saved_is_counted(store):
    def outcome(params, holder):
        holder.report(*[1.0] * params["x"], length=10)
        store.test_clock.now += params["x"]
        return 1.0 if params["x"] == 10 else "nan"

    compute = sweep_of(store, outcome, {"x": [10, 2, 3]}).compute
    assert (compute.full_trainings, compute.saved_trainings, compute.saved_seconds) == pytest.approx((1.5, 1.5, 15))


def test_users_text_stays_text_in_markdown_and_on_a_terminal(store):
    name = "<img src=x>`[a](b)"
    found = sweep_of(store, lambda *_: 1.0, {name: ["\x1b[2J", "```\n# x"]}, name="*<b>*")
    assert "\x1b" not in found.text() + found.markdown()
    assert found.markdown().startswith("# Sweep \\*\\<b\\>\\* (")
    prose = [line for line in found.markdown().splitlines() if not line.startswith("    ")]
    assert all("](" not in part.replace("\\](", "") for line in prose for part in line.split("`")[::2])


@pytest.mark.parametrize("values", [["adam", "adamw", "sgd"], [0.5, 1, 2, None]])
def test_a_category_or_a_null_that_kills_is_named(store, values):
    space = {"lr": SPACE["lr"], "choice": values}
    found = sweep_of(store, lambda it, _: "nan" if it["choice"] == values[-1] else it["lr"], space, 40, search="sobol")
    assert (found.unstable_values, found.unstable, verdicts(found)["choice"]) == (
        {"choice": values[-1:]},
        None,
        "matters",
    )


def test_one_death_is_not_blamed_on_the_batch_when_another_hyperparameter_fits_as_well(store):
    points = [{"width": 64, "batch_size": 16}, {"width": 4096, "batch_size": 32}]
    space = {"width": [64, 4096], "batch_size": [16, 32]}
    assert (
        sweep_of(store, lambda it, _: "oom" if it["width"] > 64 else 1.0, space, 2, start_with=points).out_of_memory
        is None
    )


def test_a_best_value_that_an_edit_has_left_outside_is_no_edge(store):
    found = sweep_of(store, lambda params, _: (params["x"] - 3) ** 2, {"x": {"min": 1.0, "max": 9}}, 20)
    steering.edit(store, found.id, {"parameters": {"x": {"min": 6}}})
    assert (verdicts(found), report(store, found.id).edges) == ({"x": "matters"}, [])


def chapter(found, key):
    return [remark.text for each in found.chapters if each.id == key for remark in each.remarks]


GRID = {"width": [64, 128, 256, 512], "act": ["relu", "gelu"], "x": [1, 2, 3, 4, 5]}


def test_every_death_is_counted_with_its_own_cause_and_the_values_that_kill(store):
    def outcome(params, _):
        if params["width"] >= 256:
            return "crashed", "Killed by SIGSEGV (Segmentation fault) at train.py:4; a native library crashed."
        return (
            ("failed", f"ValueError at train.py:9: {params['x']} is odd.") if params["act"] == "gelu" else params["x"]
        )

    found = sweep_of(store, outcome, GRID, 40, start_with=[{"width": 64, "act": "relu", "x": 1}])
    tally, crash, error = chapter(found, "deaths")
    assert tally == "30 of the search's 40 trials died: 20 crashed and 10 failed."
    assert crash.endswith("a native library crashed. All 20 trials with `width` of 256 or more crashed.")
    assert error.endswith("All 20 trials with `act` set to `gelu` died, 10 of them in this way.")
    assert (verdicts(found)["width"], verdicts(found)["act"]) == ("matters", "matters")
    assert sum("leave those values out" in text for text in chapter(found, "advice")) == 2
    steering.edit(store, found.id, {"parameters": {"width": [64, 128], "act": ["relu"]}})
    assert "leave those values out" not in report(store, found.id).text()


@pytest.mark.parametrize(
    ("kills", "sentences"),
    [
        (lambda it: it["width"] == 128, ["All 10 trials with `width` set to `128` hung."]),
        (lambda it: it["x"] in (1, 5), ["All 8 trials with `x` of 1 or less", "All 8 trials with `x` of 5 or more"]),
        (
            lambda it: it["width"] > 128 and it["act"] == "gelu",
            ["All 10 trials with `width` of 256 or more and `act` set to `gelu` hung."],
        ),
    ],
)
def test_one_value_two_ends_or_a_pair_that_kills_is_named(store, kills, sentences):
    text = sweep_of(store, lambda it, _: "hung" if kills(it) else 1.0, GRID, 40).text()
    assert all(sentence in text for sentence in sentences), text


def test_a_value_that_kills_in_many_ways_is_named(store):
    def outcome(params, _):
        return ("failed", f"Error at train.py:{params['x']}{params['width']}.") if params["act"] == "gelu" else 1.0

    remarks = chapter(sweep_of(store, outcome, GRID, 40), "deaths")
    assert remarks[-2:] == [
        "10 more trials died of 10 rarer causes, which `sweepd trials` lists.",
        "All 20 trials with `act` set to `gelu` failed.",
    ]


def test_a_small_grid_names_the_value_with_a_doubt(store):
    found = sweep_of(store, lambda it, _: "crashed" if it["width"] > 128 else 1.0, {"width": GRID["width"]})
    assert "Both trials with `width` of 256 or more crashed, though so few may be chance." in found.text()


def test_trials_that_were_pruned_before_a_late_bug_do_not_clear_their_values(store):
    def outcome(params, holder):
        holder.report(*[1.0] * (9 if params["x"] > 3 else 1), length=9, verdict_due=True)
        return "failed" if params["x"] > 3 else "pruned"

    found = sweep_of(store, outcome, GRID, 40, pruner="asha")
    assert "failed" in found.text()
    assert "trials with `x`" not in found.text()


@pytest.mark.slow
@pytest.mark.parametrize("search", ["auto", "random"])
def test_an_effect_that_decides_among_the_top_trials_is_not_denied(store, search):
    def outcome(params, _):
        return (math.log10(params["lr"]) + 1) ** 2 - params["bs"] / 100

    space = {"lr": SPACE["lr"], "bs": [16, 32]}
    found = [verdicts(sweep_of(store, outcome, space, 30, search=search, seed=seed))["bs"] for seed in range(3)]
    assert "does_not_matter" not in found
    assert "matters" in found


def test_the_only_hyperparameter_is_found_to_matter_although_most_trials_were_pruned(store):
    def outcome(params, holder):
        for steps, progress in (1, 1 / 9), (2, 1 / 3), (6, 1):  # the best rate falls as training goes on
            loss = 0.31 + 0.1 * (math.log10(params["lr"]) + 1 + 1.5 * progress) ** 2 + abs(noise.gauss(0, 0.05))
            if verdict := holder.report(*[loss] * steps, length=9, verdict_due=progress < 1):
                return verdict.state
        return loss

    noise, space = random.Random(0), {"lr": {"min": 1e-4, "max": 1, "log": True}}
    assert verdicts(sweep_of(store, outcome, space, 26, pruner="auto")) == {"lr": "matters"}


def test_no_advice_leads_back_to_values_that_lost(store):
    points = [{"x": x} for x in (9.0, 8.0, 7.0, 6.0, 5.0, 4.5, 4.0, 3.5, 2.0, 1.5, 1.0, 3.0)]
    found = sweep_of(store, lambda it, _: (it["x"] - 3) ** 2, {"x": {"min": 1.0, "max": 9}}, 12, start_with=points)
    steering.edit(store, found.id, {"parameters": {"x": {"min": 3}}})
    assert (verdicts(found), report(store, found.id).edges) == ({"x": "matters"}, [])


def test_a_faster_split_that_did_worse_is_not_advised(store):
    def outcome(params, holder):
        holder.report(1.0, length=1)
        store.test_clock.now += 640 / params["batch_size"]
        return params["batch_size"]

    space = {"batch_size": [16, 64], "accumulation_steps": [1, 4]}
    assert sweep_of(store, outcome, space, constraints="batch_size * accumulation_steps == 64").fastest_split is None


def test_top_trials_that_ignore_their_seeds_are_not_called_significantly_apart(store):
    found = sweep_of(store, lambda it, _: it["x"], {"x": [1, 2]}, confirm={"top": 2, "seeds": 3})
    assert [each.is_behind for each in found.confirmation] == [False, False]
    assert chapter(found, "confirmation")[-1].startswith("The results were the same on every seed")


def test_doubts_about_the_result_follow_the_headline(store):
    def outcome(params, holder):
        kinds = {1: ["weights_moment", "stall", "doubtful_score"], 2: ["weights_moment"], 3: ["doubtful_score"]}
        notes = [Note(kind=kind, message=f"{kind} {params['x']}.") for kind in kinds[params["x"]]]
        holder.report(findings=[Findings(notes=notes)])
        return params["x"]

    found = sweep_of(store, outcome, {"x": [1, 2, 3]}, start_with=[{"x": 1}, {"x": 2}])
    assert chapter(found, "best")[1:4] == [
        "Its score may have been misread. doubtful_score 1.",
        "Its weights may not be those that earned its score. weights_moment 1.",
        "The score of trial 2 may have been misread, so it might be the real winner. Trial 2: doubtful_score 3.",
    ]


def test_a_trial_that_blew_up_before_its_first_report_is_pointed_out(store):
    def outcome(params, holder):
        holder.report(138_619 if params["x"] == 3 else 2.3, 1.0, name="loss")
        return params["x"]

    found = sweep_of(store, outcome, {"x": [1, 2, 3]}, start_with=[{"x": 3}])
    assert "The first `loss` of trial 0 was 138,619, where others began as low as 2.3." in found.text()


def test_the_edge_of_a_case_is_found_and_only_that_case_is_widened(store):
    cases = [{"min": 1.0, "max": 2, "when": {"opt": "a"}}, {"min": 5.0, "max": 9, "when": {"opt": "b"}}]
    found = sweep_of(
        store, lambda params, _: -params["x"] if params["opt"] == "a" else 0, {"opt": ["a", "b"], "x": cases}, 30
    )
    [edge] = found.edges
    assert "x.cases.0.max=2.5" in edge.command
    assert read_assignments(shlex.split(edge.command)[3:], sweeps.read(store, found.id).spec) == edge.changes


@pytest.mark.parametrize(
    ("steps", "keys", "is_suggested"),
    [
        (5_000, {}, True),
        (50, {}, False),
        (5_000, {"search": "auto"}, False),
        (5_000, {"fuse": "auto"}, False),
        (5_000, {"resources": {"time": 99}}, False),
    ],
)
def test_fusing_is_suggested_where_the_steps_of_fit_are_short(store, steps, keys, is_suggested):
    def outcome(params, holder):
        store.test_clock.now += 4
        holder.position = steps
        holder.measure(epoch_loss=1.0, grad_norm=1.0)
        return params["lr"]

    assert ("fuse: auto" in sweep_of(store, outcome, trials=10, **{"search": "random", **keys}).text()) == is_suggested
