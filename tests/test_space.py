"""Constraints, conditions, first points, budgets and edits, as they are written."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepd import SpecError, SweepSpec
from sweepd.spec.editing import edited, read_assignments
from sweepd.spec.expression import Expression
from sweepd.spec.load import load_sweep

PARAMETERS = {
    "lr": {"min": 1e-5, "max": 1, "log": True},
    "batch_size": [16, 32],
    "optimizer": ["adam", "sgd"],
    "momentum": {"min": 0.5, "max": 0.9, "when": {"optimizer": "sgd"}},
    "model.depth": {"min": 1, "max": 4},
}


def load(tmp_path, **keys):
    return load_sweep({"run": "m:f", "code": None, "parameters": PARAMETERS, **keys}, home=tmp_path)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("a * b <= 256", True),
        ("1 < a < b", False),
        ("a % b == 0 and not name == 'sgd'", True),
        ("name in ['sgd', 'lars'] or -a > 0", False),
        ("max(a, b, 1e2) == 100 and log2(a) == 4", True),
        ("clip == null and clip > 1e300", True),
        ("model.depth ** 2 == 9", True),
        ("a / (b - 8) > 0", False),
        ("name * 9 ** 9 ** 9 > 0", False),
        ("absent > 0", None),
        ("absent > 0 and a < 0", False),
        ("absent > 0 or a > 0", True),
        ("absent > 0 and a > 0", None),
        ("0.1 + 0.2 <= 0.3 == 0.1 * 3", True),
    ],
)
def test_an_expression_is_worked_out_without_python(text, holds):
    assert Expression(text).holds({"a": 16, "b": 8, "name": "adam", "clip": None, "model.depth": 3}) is holds


@given(
    st.lists(st.sampled_from([*"ab()[]<>=*/-.,'9 \0\\", "**", " in ", " if ", "min", "not ", "lambda:"])).map("".join)
)
def test_any_text_is_either_refused_clearly_or_can_be_worked_out(text):
    try:
        expression = Expression(text)
    except ValueError:
        return
    assert expression.holds({"a": 2, "b": "x"}) in (True, False, None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"constraints": ["__import__('os').system('true') == 0"]}, "constraints.0: .* is not allowed"),
        ({"constraints": ["lr.__class__ == 1"]}, "there is no parameter `lr.__class__`"),
        ({"constraints": ["batchsize > 1"]}, "did you mean `batch_size`"),
        ({"constraints": ["optimizer == sgd"]}, "if it is text, write 'sgd'"),
        ({"constraints": ["lr = 1"]}, "cannot be read"),
        ({"constraints": ["lr * 2"]}, "neither true nor false"),
        ({"constraints": ["-" * 490 + "lr > 0", "(" * 400]}, "cannot be read"),
        ({"constraints": ["lr > 2"]}, "none of thousands of random settings meets"),
        ({"parameters": {"x": [1, 2]}, "constraints": ["x > 1", "x < 2"]}, "no setting meets"),
        ({"parameters": {"x": {"value": 1, "when": "y > 0"}, "y": {"value": 1, "when": "x > 0"}}}, "depends on itself"),
        ({"start_with": [{"lr": 2}]}, r"start_with.0.lr: `2` is not a float from 1e-05 to 1"),
        ({"start_with": {"model.depth": 1.5}}, "is not an integer"),
        ({"start_with": [{"rl": 1}]}, "no such parameter"),
        ({"start_with": [{"batch_size": 32}], "constraints": "batch_size < 20"}, "breaks a constraint"),
        ({"budget": {"time": "soon"}}, "budget.time: expected a time"),
        ({"budget": {"full_trainings": 0}}, "budget.full_trainings: expected greater than 0"),
        ({"confirm": {"seeds": 1}}, "confirm.seeds"),
        ({"concurrency": 0}, "concurrency"),
    ],
)
def test_a_mistake_names_its_key_and_its_cause(tmp_path, keys, message):
    with pytest.raises(SpecError, match=message):
        load(tmp_path, **keys)


def test_a_condition_that_never_holds_gets_a_warning(tmp_path):
    parameters = {**PARAMETERS, "momentum": {"value": 0.9, "when": {"optimizer": "SGD"}}}
    assert "never to hold" in load(tmp_path, parameters=parameters).warnings[0]
    assert "did you mean `sgd`" in load(tmp_path, constraints="optimizer != 'SGD'").warnings[0]
    assert load(tmp_path).warnings == []


def test_a_first_point_is_filled_in_to_meet_the_constraints(tmp_path):
    spec = load(tmp_path, constraints="batch_size * model.depth <= 32", start_with={"batch_size": 32}).spec
    assert spec.space.filled(spec.start_with[0])["model.depth"] == 1


def test_the_stored_form_reads_back_the_same(tmp_path):
    spec = load(tmp_path, constraints="lr < 0.1", budget={"time": "2h"}, confirm={}, start_with={"lr": 1e-3}).spec
    stored = spec.stored()
    assert (stored["budget"], stored["parameters"]["momentum"]["when"]) == ({"time": 7200}, "optimizer == 'sgd'")
    assert SweepSpec(**stored) == spec == pickle.loads(pickle.dumps(spec))


@pytest.mark.parametrize(
    ("word", "path", "expected"),
    [
        ("lr.max=10", "parameters/lr", {"min": 1e-5, "max": 10, "type": "float", "log": True, "step": None}),
        ("lr=3e-4", "parameters/lr", {"value": 3e-4}),
        ("batch_size=[8, 16]", "parameters/batch_size", {"values": [8, 16]}),
        ("momentum=[0.9]", "parameters/momentum", {"values": [0.9], "when": "optimizer == 'sgd'"}),
        ("model.depth={min: 0.5, max: 2}", "parameters/model.depth/type", "float"),
        ("model.depth.max=8", "parameters/model.depth/max", 8),
        ("parameters.new={min: 1, max: 2}", "parameters/new/type", "int"),
        ("budget.time=1h", "budget", {"trials": 30, "time": 3600}),
        ("constraints=batch_size > 16", "constraints", ["batch_size > 16"]),
        ("confirm.top=2", "confirm", {"top": 2, "seeds": 5}),
        ("lr.min=0.01", "start_with", []),
    ],
)
def test_an_edit_changes_only_what_it_names(tmp_path, word, path, expected):
    spec = load(tmp_path, start_with={"lr": 1e-3}).spec
    found = edited(spec, read_assignments([word], spec)).stored()
    for part in path.split("/"):
        found = found[part]
    assert found == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lr"], "expected KEY=VALUE"),
        (["batchsize=[1]"], "did you mean `batch_size`"),
        (["trials=9"], "did you mean `budget.trials`"),
        (["lr=0.01,0.1"], "expected a number, `.a, b.` or"),
        (["lr=[1"], "not valid YAML"),
        (["lr=1", "lr.max=2"], "both whole and in parts"),
        (["batch_size.max=64"], "batch_size.min: this key is required"),
    ],
)
def test_a_bad_edit_is_explained(tmp_path, words, message):
    spec = load(tmp_path).spec
    with pytest.raises(SpecError, match=message):
        edited(spec, read_assignments(words, spec))
