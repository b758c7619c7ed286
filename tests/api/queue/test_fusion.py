"""Which trials the server offers to a fused group, and what it charges them."""

import secrets

import pytest

from holders import LEASE, NO_FILES, Holder, claim, submit
from sweepd.errors import SpecError
from sweepd.protocol import PROTOCOL, ClaimRequest
from sweepd.protocol.workers import Joining
from sweepd.spec import SweepSpec
from sweepd_api.queue import claims, trial_cache
from sweepd_api.queue.failures import MAX_ATTEMPTS
from sweepd_api.search.budget import BudgetUsage
from sweepd_api.search.view import SweepView, Timing, TrialRecord, TrialTable

SPACE = {"lr": {"min": 1e-4, "max": 1.0, "log": True}, "width": [16, 32, 64], "act": ["relu", "tanh"]}


def join(store, first, size, request_id=None, same=None):
    joins = Joining(token=first.token, size=size, same=first.assignment.fusion.same if same is None else same)
    request = ClaimRequest(
        id=request_id or secrets.token_hex(), worker="w", capacity={"protocol": PROTOCOL}, joins=joins
    )
    found = claims.claim(store, NO_FILES, request, LEASE).assignment
    return found and Holder(store, assignment=found)


def group(store, size=None):
    members = [Holder(store)]
    size = size or (members[0].assignment.fusion.most if members[0].assignment.fusion else 1)
    while len(members) < size and (member := join(store, members[0], size)):
        members.append(member)
    return members


def params_of(members, name):
    return [member.assignment.params[name] for member in members]


@pytest.mark.parametrize("search", ["auto", "random", "sobol", "tpe"])
def test_the_search_proposes_groups_that_agree_on_sizes_and_kinds(store, search):
    submit(store, parameters=SPACE, fuse=6, search=search, budget=24, pruner="none")
    for _ in range(4):
        members = group(store)
        assert members[0].assignment.fusion.same == ["width", "act"]
        assert [len({*params_of(members, name)}) for name in SPACE] == [6, 1, 1]
        for member in members:
            member.finish(value=abs(member.assignment.params["lr"] - 0.01))
    assert claim(store).idle


def test_a_grid_is_covered_once_in_whole_groups(store):
    submit(store, parameters={"lr": [0.1, 0.2, 0.3], "width": [1, 2]}, fuse="auto", search="grid")
    groups = [group(store, 64) for _ in range(2)]

    assert [sorted(params_of(each, "lr")) for each in groups] == [[0.1, 0.2, 0.3]] * 2
    assert [{*params_of(each, "width")} for each in groups] == [{1}, {2}]


@pytest.mark.parametrize(
    ("keys", "others", "most"),
    [
        ({"search": "random"}, 0, 40),
        ({"search": "random"}, 3, 10),
        ({"parameters": {"lr": SPACE["lr"]}}, 0, 10),
        ({"search": "random", "concurrency": 3}, 0, 3),
        ({"search": "random", "concurrency": 1}, 0, None),
        ({"fuse": False}, 0, None),
    ],
)
def test_a_group_leaves_trials_to_other_workers_and_results_to_the_sampler(store, keys, others, most):
    for number in range(others):
        claim(store, worker=f"idle-{number}")
    submit(store, **{"parameters": SPACE, "fuse": "auto", "budget": 40, **keys})
    fusion = Holder(store).assignment.fusion

    assert (fusion and fusion.most) == most


def test_a_sampler_that_learns_first_tries_several_sizes_singly(store):
    submit(store, parameters=SPACE, fuse="auto", budget=22, pruner="none")
    sizes = []
    while sum(sizes) < 22:
        sizes.append(len(members := group(store)))
        for member in members:
            member.finish(value=member.assignment.params["lr"])
    assert sizes == [1] * 6 + [8, 8]


def test_a_repeated_request_adds_one_member(store):
    submit(store, parameters=SPACE, fuse=4)
    first = Holder(store)
    assert join(store, first, 4, "again").assignment == join(store, first, 4, "again").assignment


def test_regrouping_never_uses_up_a_trials_attempts_and_draws_no_new_trial_in(store):
    submit(store, parameters=SPACE, fuse=4, search="random")
    for member in group(store):
        member.finish(None, {"max_group": 2})
    for _ in range(MAX_ATTEMPTS + 1):
        pairs = [group(store), group(store)]
        assert [[member.assignment.number for member in each] for each in pairs] == [[0, 1], [2, 3]]
        assert join(store, pairs[1][0], 2) is None
        for member in (*pairs[0], *pairs[1]):
            member.finish(None, {"max_group": 64})


def test_a_trial_that_a_group_has_turned_away_is_not_offered_to_it_again(store):
    submit(store, parameters=SPACE, fuse=4, search="random")
    first, second = group(store, 2)
    second.finish(None, {"max_group": 64})
    assert join(store, first, 4).assignment.number == 2


def test_members_must_start_from_one_step(store, files):
    submit(store, parameters=SPACE, fuse=3, search="random")
    for member, steps in zip(group(store), (1, 2, 1), strict=True):
        member.files = files
        member.report(*[1.0] * steps, length=9)
        member.save()
        member.finish(None)

    assert [member.assignment.number for member in group(store)] == [0, 2]


def test_a_member_is_charged_its_share_and_a_group_counts_as_one_worker(store):
    sweep = submit(store, parameters=SPACE, fuse=4, budget={"time": "1h"})
    for member in group(store):
        member.report(1.0, length=9, share=0.25)
    with store.read() as tx:
        view, attempts = trial_cache.snapshot(tx, tx.sweeps.get(sweep)).view, tx.attempts.open()

    assert view.workers == 1
    assert view.timing.worked == pytest.approx(sum(each.seconds for each in attempts) / 4)
    assert [trial.wall_factor for trial in view.trials] == pytest.approx([4] * 4)


def test_a_time_budget_buys_more_fused_trainings_but_none_that_would_end_late():
    def usage(elapsed, pruner="none", **seconds):
        trials = TrialTable([TrialRecord(0, "completed", {"x": 1}, 1.0, progress=1, **seconds)])
        spec = SweepSpec(run="m:f", parameters={"x": [1, 2]}, budget={"time": 100}, pruner=pruner)
        return BudgetUsage(SweepView(spec, trials, timing=Timing(elapsed=elapsed)))

    fused = {"seconds": 2, "shared_seconds": 28}
    assert usage(30, **fused).remaining == pytest.approx(5 * usage(30, seconds=10).remaining)
    assert [usage(elapsed, **fused).can_finish(None) for elapsed in (60, 80)] == [True, False]
    assert [usage(elapsed, "auto", **fused).can_finish(None) for elapsed in (80, 95)] == [True, False]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fuse": 1}, "from 2 to 64"),
        ({"fuse": "fast"}, "expected `auto`"),
        ({"run": None, "command": "python train.py"}, "--slots auto"),
        ({"resources": {"time": "1m"}}, "resources.time"),
        ({"resources": {"gpus": 2}}, "several GPUs"),
    ],
)
def test_what_cannot_be_combined_with_fuse_is_refused(keys, message):
    with pytest.raises((SpecError, ValueError), match=message):
        SweepSpec(**{"run": "m:f", "parameters": SPACE, "fuse": "auto", **keys})


@pytest.mark.parametrize(("written", "meant"), [("8", 8), (8.0, 8), (True, "auto"), (None, False)])
def test_fuse_may_be_written_as_people_do(written, meant):
    assert SweepSpec(run="m:f", parameters=SPACE, fuse=written).fuse == meant
