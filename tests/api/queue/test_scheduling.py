"""Pausing, promoting, budgets, edits and confirmation, through the real queue."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from holders import LEASE, Holder, claim
from playing import STEPS, playing
from sweepd import ranking
from sweepd.divergence import BASELINE, Watch
from sweepd.errors import Refused
from sweepd.protocol import Batch, Report
from sweepd.protocol.workers import PREVIEW
from sweepd_api import sweeps
from sweepd_api.queue import attempts, decisions, scheduling, steering, trial_cache
from sweepd_api.report import report
from sweepd_api.search import pruning, samplers
from sweepd_api.search.budget import BudgetUsage
from sweepd_api.search.schedulers import SCHEDULERS
from sweepd_api.search.view import TrialTable
from sweepd_api.store import Store


@pytest.fixture
def player(tmp_path, files):
    with playing(str(tmp_path / "sweeps.db"), files) as player:
        yield player


def timing(player):
    with player.store.read() as tx:
        return trial_cache.snapshot(tx, tx.sweeps.get(player.sweep)).view.timing


def test_trials_wait_at_rungs_and_only_the_best_are_resumed_and_finished(database, files):
    with playing(database, files) as player:
        player.submit({"x": [5, 4, 3, 9, 8, 1, 7, 2, 6]}).play()
        completed = {trial.params["x"] for trial in player.trials if trial.state == "completed"}
        assert (completed, set(player.info.counts), player.spent < 4.5) == ({1, 2, 3}, {"completed", "pruned"}, True)
        best = player.info.best
        assert [
            step for step, _ in sweeps.curve(player.store, player.sweep, best.number, "val_loss", None, 99).items
        ] == [*range(STEPS)]
        assert any(trial.attempts > 1 for trial in player.trials if trial.state == "completed")
        assert "At 11% of training its `val_loss` of 9.889 ranked" in player.trials[3].reason
        assert player.info.reason == "It has tried every configuration that its search space allows: 9 trials."
        assert not [path for path in files.place.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("workers", "can_pause", "pruner"),
    [(1, True, "auto"), (4, True, "auto"), (3, False, "auto"), (2, True, "none"), (2, True, "asha")],
)
def test_a_budget_of_full_trainings_is_used_but_never_passed(player, workers, can_pause, pruner):
    player.workers, player.can_pause = workers, can_pause
    player.submit(budget={"full_trainings": 4}, pruner=pruner).play()
    assert (player.info.state, bool(player.info.best), 3 <= player.spent <= 4 + 1e-6) == ("finished", True, True)
    assert (max(trial.attempts for trial in player.trials) > 1) == (can_pause and pruner == "auto")
    assert len({trial.params["x"] for trial in player.trials}) == len(player.trials)


def test_racing_workers_repeat_no_configuration_and_keep_to_the_budget(database, files):
    def work(name):
        while player.info.state == "running":
            holder = player.take(name)
            while holder and player.step(holder):
                pass

    with playing(database, files) as player, ThreadPoolExecutor(4) as threads:
        player.submit({"x": list(range(200))}, budget={"full_trainings": 3})
        list(threads.map(work, "abcd"))
        assert (bool(player.info.best), player.spent <= 3 + 1e-6) == (True, True)
        assert len({trial.params["x"] for trial in player.trials}) == len(player.trials)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_time_budget_is_kept_and_runs_only_while_a_trial_does(player, workers):
    player.workers = workers
    player.submit(budget={"time": 80})
    player.clock.now += 10_000
    player.play()
    assert (player.info.state, bool(player.info.best), 80 - STEPS <= timing(player).elapsed <= 80) == (
        "finished",
        True,
        True,
    )


def test_when_time_is_up_only_the_best_trial_goes_on(player):
    player.workers = 3
    player.submit(budget={"time": 5}, pruner="none").play()
    assert player.info.counts == {"completed": 1, "pruned": 2}
    assert "`budget.time` ran out" in player.trials[-1].reason


@pytest.mark.parametrize("budget", [{"trials": 12}, {"full_trainings": 2}, {"full_trainings": 0.1}, {"time": 20}])
@pytest.mark.parametrize("can_pause", [True, False])
def test_a_trial_completes_although_the_top_trials_die_late(player, budget, can_pause):
    def curve(params, progress, seed):
        return "nan" if params["x"] < 3 and progress > 0.8 else params["x"] - progress

    player.curve, player.can_pause = curve, can_pause
    player.submit({"x": list(range(12))}, budget=budget, start_with=[{"x": 4}]).play()
    assert (player.info.state, bool(player.info.best)) == ("finished", True)
    assert len(player.trials) <= budget.get("trials", 99)


def test_code_that_fails_at_its_end_is_not_run_in_full_for_every_trial(player):
    player.curve = lambda params, progress, seed: "failed" if progress == 1 else params["x"]
    player.submit(budget={"trials": 15}).play()
    assert (player.info.counts["failed"], player.info.paused_itself) == (5, True)


@pytest.mark.parametrize("pruner", ["auto", "asha"])
def test_top_trials_that_fail_at_their_end_leave_the_sweep_to_others(player, pruner):
    player.curve = lambda params, progress, seed: "failed" if progress == 1 and params["x"] < 4 else params["x"]
    player.workers = 2
    player.submit({"x": list(range(12))}, pruner=pruner, budget=12).play()
    assert (player.info.state, len(player.trials), bool(player.info.best)) == ("finished", 12, True)


def test_a_retry_that_dies_does_not_undo_a_result(player):
    best = player.submit(budget={"full_trainings": 1.5}).play().info.best
    count, player.curve = len(player.trials), lambda *_: "oom"
    steering.retry(player.store, player.sweep, best.number)
    assert (len(player.play().trials), player.info.best) == (count + 1, best)


@pytest.mark.parametrize("parameters", [{"x": [1, 2]}, {"x": {"min": 1, "max": 10**7}}])
def test_an_edit_leaves_the_budget_alone(player, parameters):
    player.submit(parameters, budget={"trials": 2})
    steering.edit(player.store, player.sweep, {"parameters": {"x": {"min": 0.0, "max": 1}}})
    assert player.info.max_trials == 2


def test_a_new_constraint_ends_the_paused_trials_that_break_it(player):
    player.submit({"x": [1, 2, 3, 4, 5, 6]}).play(ticks=6)
    steering.edit(player.store, player.sweep, {"constraints": ["x != 2"]})
    assert [trial.state for trial in player.trials] == ["paused", "pruned"]


def test_confirming_and_retrying_spend_no_time_budget(player):
    player.submit(budget={"time": 40}, confirm={"top": 1, "seeds": 2}).play()
    steering.retry(player.store, player.sweep, 0)
    player.play()
    assert timing(player).elapsed <= 40 < timing(player).worked - STEPS


def test_when_everything_dies_a_compute_budget_still_ends(player):
    player.curve = lambda params, progress, seed: "nan"
    assert player.submit(budget={"full_trainings": 0.5}).play().info.counts == {"nan": 14}


@pytest.mark.parametrize(("start_seconds", "pauses"), [(0.05, True), (0.5, True), (30, False)])
def test_pausing_takes_at_most_three_percent_of_the_time(player, start_seconds, pauses):
    player.start_seconds = start_seconds
    measured = timing(player.submit(budget={"trials": 20}).play())
    assert (measured.pausing > 0, measured.pausing <= 0.03 * measured.worked) == (pauses, True)


def test_a_pause_whose_checkpoint_does_not_arrive_is_not_asked_for_again(player):
    player.submit(budget={"trials": 9})
    for expected in ("paused", None):
        holder = Holder(player.store, files=player.files)
        verdict = holder.report(1.0, length=9, verdict_due=True, can_pause=True)
        assert (holder.assignment.number, verdict and verdict.state) == (0, expected)
        holder.finish(None, {"pauses": True})


def test_a_trial_that_finds_it_cannot_save_is_judged_again(player):
    player.submit(budget={"trials": 9})
    holder = Holder(player.store, files=player.files)
    assert holder.report(1.0, length=9, verdict_due=True, can_pause=True).state == "paused"
    assert holder.report(can_pause=False) is None


def test_cancelling_prunes_the_paused_and_failures_beside_them_pause_nothing(player):
    paused = Holder(player.store, player.submit({"x": list(range(30))}).sweep, files=player.files)
    assert paused.report(1.0, length=9, verdict_due=True, can_pause=True).state == "paused"
    others = [Holder(player.store) for _ in range(7)]
    paused.save()
    paused.finish(None, {"pauses": True})
    for failing in others:
        failing.finish("failed", reason="It died.")
    assert (player.info.state, player.info.counts) == ("running", {"failed": 7, "paused": 1})
    steering.cancel(player.store, player.sweep)
    assert player.info.counts == {"failed": 7, "pruned": 1}


@pytest.mark.parametrize("pruner", ["none", "median", "asha", "hyperband"])
@pytest.mark.slow
def test_with_one_worker_the_trials_repeat_across_a_restart(tmp_path, files, pruner):
    def run(name, restarts):
        with playing(str(tmp_path / name), files) as first:
            first.submit(pruner=pruner, budget={"trials": 10}, seed=3).play(ticks=STEPS if restarts else 0)
        with playing(str(tmp_path / name), files) as second:
            second.sweep = first.sweep
            return [(trial.params, trial.state) for trial in second.play().trials]

    assert run("a.db", restarts=True) == run("b.db", restarts=False)


def test_concurrency_caps_the_trials_at_once_and_can_be_edited(player):
    player.submit(concurrency=2)
    assert [bool(claim(player.store).assignment) for _ in range(3)] == [True, True, False]
    steering.edit(player.store, player.sweep, {"concurrency": 3})
    assert [bool(claim(player.store).assignment) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("search", ["auto", "grid"])
def test_an_edit_reopens_a_finished_sweep_and_repeats_nothing(database, files, search):
    with playing(database, files) as player:
        player.submit({"x": [3, 4, 5]}, search=search, pruner="none").play()
        more = {"budget": {"trials": 50}} if search == "auto" else {}
        steering.edit(player.store, player.sweep, {"parameters": {"x": [1, 2, 3]}, **more})
        assert (player.info.state, player.info.reason) == ("running", None)
        assert sorted(trial.params["x"] for trial in player.play().trials) == [1, 2, 3, 4, 5]
        assert (player.info.state, player.info.best.params) == ("finished", {"x": 1})


def test_a_lowered_budget_ends_a_live_sweep_with_its_top_trials_finished(player):
    player.submit(budget={"trials": 99}).play(ticks=3)
    steering.edit(player.store, player.sweep, {"budget": {"trials": 1}})
    assert player.play().info.counts == {"completed": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"seed": 1},
            "notes, parameters, constraints, search, budget, concurrency, fuse, priority and confirm can be edited",
        ),
        ({"parameters": {"x": {"max": -1}}}, "parameters.x: expected `min` below `max`"),
        ({"constraints": ["x > 2"]}, "meets the constraints"),
        ({"budget": {"trails": 3}}, "did you mean `trials`"),
        ({"parameters": 3}, "parameters: expected a mapping"),
    ],
)
def test_a_bad_edit_changes_nothing(player, changes, message):
    before = player.submit().info
    with pytest.raises(Refused, match=message):
        steering.edit(player.store, player.sweep, changes)
    assert player.info == before


def test_a_warm_start_is_named_once_and_outlives_its_source(player):
    old = player.submit(name="old", budget={"trials": 9}, pruner="none").play().info
    player.submit(warm_start="old", budget={"trials": 2}, pruner="none").play(ticks=STEPS)
    assert (player.info.spec.warm_start, player.trials[0].params) == (old.id, old.best.params)
    steering.delete(player.store, player.files, old.id)
    assert player.play().info.counts == {"completed": 2}
    with pytest.raises(Refused, match="there is no sweep `old`"):
        player.submit(warm_start="old")


@pytest.mark.parametrize(("gap", "is_behind"), [(1, True), (0.0001, False)])
def test_the_top_trials_are_ranked_on_fresh_seeds(player, gap, is_behind):
    def curve(params, progress, seed):  # the first seed flatters the worse one
        return 0.01 * random.Random(f"{seed} {params}").random() + gap * params["x"] if seed != 7 else -params["x"]

    player.curve = curve
    player.submit({"x": [0, 1]}, seed=7, confirm={"top": 3, "seeds": 4}).play()
    assert [(each.confirms, each.seed, each.state) for each in player.trials[2:]] == [
        (number, seed, "completed") for seed in (8, 9, 10, 11) for number in (1, 0)
    ]
    found = report(player.store, player.sweep)
    assert (found.best.number, found.confirmation[1].is_behind) == (found.confirmation[0].trial, is_behind)
    assert ("cannot be told apart" in found.text()) != is_behind
    assert found.best.number == 0 or not is_behind
    assert json.loads(found.model_dump_json())["confirmation"][0]["seeds"] == 4


def test_top_trials_that_die_on_fresh_seeds_are_not_called_equal(player):
    player.curve = lambda params, progress, seed: "nan" if seed else params["x"]
    text = report(player.store, player.submit({"x": [0, 1]}, confirm={"seeds": 2}).play().sweep).text()
    assert ("Every top trial died on some seed" in text, "told apart" in text) == (True, False)


@pytest.mark.parametrize("seed", range(3))
def test_a_cache_that_followed_a_sweep_agrees_with_one_read_afresh(player, tmp_path, seed):
    player.workers, player.start_seconds = 3, 0.01
    player.curve = lambda params, progress, _: "oom" if params["x"] > 0.8 else params["x"] + 1 - progress
    player.submit(seed=seed, budget={"trials": 14}).play()
    for number in (0, 5, 14):  # the last is itself a retry
        steering.retry(player.store, player.sweep, number)
        player.play()
    restarted = Store(str(tmp_path / "sweeps.db"), clock=player.clock)
    with contextlib.closing(restarted), player.store.read() as tx, restarted.read() as other:
        followed, afresh = (trial_cache.load(each, each.sweeps.get(player.sweep)) for each in (tx, other))
    assert (len(followed.table), len(followed.entries)) == (14, 17)
    assert followed.table.records == afresh.table.records
    np.testing.assert_array_equal(followed.table._columns, TrialTable(afresh.table.records)._columns)
    assert vars(followed.timing) == pytest.approx(vars(afresh.timing))


def remaining(player):
    with player.store.read() as tx:
        return BudgetUsage(trial_cache.snapshot(tx, tx.sweeps.get(player.sweep)).view).remaining


def end_at(player, progress, state="nan"):
    holder = Holder(player.store, files=player.files)
    holder.report(1.0, length=1 / progress)
    holder.finish(state, reason="It died.")


def test_the_budget_that_is_shown_is_the_one_that_is_enforced(player):
    player.submit(budget={"full_trainings": 2})
    for _ in range(10):
        end_at(player, 0.001)
    assert (player.info.budget_used, remaining(player)) == pytest.approx((0.05, 1.9))


@pytest.mark.parametrize(("original", "retry", "state"), [(0.1, 1, "completed"), (0.9, 0.1, "nan")])
def test_a_retry_neither_spends_the_budget_nor_refunds_it(player, original, retry, state):
    end_at(player.submit(budget={"full_trainings": 3}), original)
    for number in (0, 1):  # the second retries the first retry
        steering.retry(player.store, player.sweep, number)
        assert remaining(player) == pytest.approx(3 - original)
        end_at(player, retry, state)
        assert (remaining(player), player.info.budget_used) == pytest.approx((3 - original, original / 3))


def test_the_search_is_never_asked_under_the_write_lock(player, monkeypatch):
    asked, write, locks = set(), player.store.write, []

    @contextlib.contextmanager
    def tracked_write():
        with write() as tx, contextlib.ExitStack() as stack:
            locks.append(tx)
            stack.callback(locks.pop)
            yield tx

    def track(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **keys: asked.add((name, len(locks))) or real(*args, **keys))

    monkeypatch.setattr(player.store, "write", tracked_write)
    methods = ["next_action", "on_report", "unneeded", "out_of_time", "why_stopped"]
    for owner, name in [(samplers, "suggest"), *((SCHEDULERS["auto"], name) for name in methods)]:
        track(owner, name)
    player.workers = 3
    player.submit(budget={"full_trainings": 6, "time": 100}).play()
    steering.edit(player.store, player.sweep, {"budget": {"full_trainings": 7}})
    assert (player.play().info.state, asked) == ("finished", {(name, 0) for name in ["suggest", *methods]})


def test_a_decision_is_made_again_if_another_trial_takes_its_budget_meanwhile(player, monkeypatch):
    player.submit(budget={"full_trainings": 1.4})  # enough for both to reach a third, and for one to finish
    first = Holder(player.store, files=player.files)
    first.report(1.0, length=3)
    second = Holder(player.store, files=player.files)
    second.report(1.0, length=3)
    verdicts, judge = [], pruning.judge

    def interrupted(*args, **keys):
        decision = judge(*args, **keys)
        monkeypatch.undo()
        verdicts.append(second.report(verdict_due=True))
        return decision

    monkeypatch.setattr(pruning, "judge", interrupted)
    verdicts.append(first.report(verdict_due=True))
    assert [verdict and verdict.state for verdict in verdicts] == [None, "pruned"]


@pytest.mark.parametrize("blow_up", range(44, 50))
def test_the_server_finds_a_divergence_at_the_report_where_the_trial_does(player, blow_up):
    player.submit()
    assignment = claim(player.store).assignment
    watch, reports = Watch(assignment.rules), []
    for step in range(100):
        loss = {"loss": (step, 1 if step < 10 else 20 if step < blow_up else 1e6)}
        reports.append(Report(values=loss | ({BASELINE: (step, 20)} if step == 10 else {}), position=step, serial=step))
        if watch.verdict_due(reports[-1]):
            break
    attempt = attempts.report(player.store, Batch(token=assignment.token, sequence=1, reports=reports), LEASE)
    assert (decisions.judge(player.store, attempt, False).state, step - blow_up in (3, 4)) == ("diverged", True)


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_the_databases_best_trial_is_the_first_of_the_ranking(player, goal):
    player.curve = lambda params, progress, seed: "nan" if params["x"] == 5 else params["x"] % 3
    player.submit({"x": list(range(6))}, metric={"name": "val_loss", "goal": goal}, pruner="none").play()
    assert player.info.best == min(
        player.trials, key=lambda trial: ranking.sort_key(player.info.spec, trial, trial.progress)
    )


def test_a_sweep_does_not_end_while_finalists_that_were_resumed_meanwhile_are_running(player, monkeypatch):
    player.submit(budget={"trials": 9}, search="random").play(trials=2)
    steering.edit(player.store, player.sweep, {"budget": {"trials": 2}})
    assert player.info.counts == {"paused": 2}

    def interrupted(tx, sweep, **options):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: [claim(player.store, worker=name) for name in "abcd"]).result()
        return trial_cache.snapshot(tx, sweep, **options)

    monkeypatch.setattr(scheduling, "snapshot", interrupted)
    scheduling.advance(player.store, player.sweep)
    assert (player.info.state, player.info.counts.get("running", 0) > 0) == ("running", True)


def test_a_sweep_ends_even_if_the_server_died_just_after_storing_its_last_result(player, monkeypatch):
    player.submit({"x": [1]})
    with monkeypatch.context() as patch:
        patch.setattr(scheduling, "advance", lambda *_: None)
        Holder(player.store).finish(value=1.0)
    assert player.info.state == "running"
    scheduling.advance_periodically(player.store)
    assert player.info.state == "finished"


def test_previews_and_training_losses_reach_the_search_and_leave_the_value_alone(player):
    holder = Holder(player.store, player.submit(budget={"trials": 9}).sweep)
    reports = [
        Report(values={name: (step, value) for name, value in values.items()}, position=step, length=90, serial=step)
        for step, values in [(1, {"loss": 9}), (9, {"loss": 3}), (10, {PREVIEW: 0.5, "loss": 1, "val_loss": 2})]
    ]
    batch = Batch(token=holder.assignment.token, sequence=1, reports=reports, verdict_due=True)
    decisions.judge(player.store, attempts.report(player.store, batch, LEASE), can_pause=False)
    with player.store.read() as tx:
        [trial] = trial_cache.snapshot(tx, tx.sweeps.get(player.sweep)).view.trials
    assert (trial.value, trial.rungs, trial.previews, trial.train_losses) == (2, [2], [0.5], [2])


@pytest.mark.parametrize(
    ("keys", "allowed"), [({}, 2**30), ({"resources": {"host_memory": "1GB"}}, 10**8), ({"pruner": "asha"}, 0)]
)
def test_only_the_default_pruner_asks_for_previews_and_within_the_trials_memory(player, keys, allowed):
    assert claim(player.store, player.submit(**keys).sweep).assignment.rules.preview_bytes == allowed


@pytest.mark.parametrize(("drift", "is_said"), [(0, True), (0.01, False)])
def test_a_running_sweep_says_when_more_search_is_unlikely_to_pay(player, drift, is_said):
    player.submit(search="sobol", pruner="none", budget={"trials": 99})
    for number in range(50):
        assert not player.info.warnings
        Holder(player.store).finish(value=1 + number % 3 - drift * number)
    assert any("unlikely to pay" in warning for warning in player.info.warnings) == is_said


def test_many_paused_trials_are_pruned_a_few_at_a_time_until_none_is_left(player, monkeypatch):
    player.submit(budget={"trials": 99}).play(trials=3)
    monkeypatch.setattr(scheduling, "PRUNED_AT_ONCE", 1)
    monkeypatch.setattr(SCHEDULERS["auto"], "unneeded", lambda self: self.trials.in_state("paused"))
    paused = player.info.counts["paused"]
    scheduling.advance(player.store, player.sweep)
    assert (paused > 1, player.info.counts) == (True, {"pruned": paused})


def test_a_sweep_ends_well_after_all_its_hyperparameters_are_pinned(player):
    player.submit(budget={"trials": 9}).play(trials=3)
    steering.edit(player.store, player.sweep, {"parameters": {"x": 0.5}})
    info = player.play().info
    assert (info.state, info.search_error, bool(info.best)) == ("finished", None, True)


def test_a_trial_that_is_stopped_in_a_tie_is_not_told_that_the_budget_ran_out(player):
    player.curve, player.can_pause = lambda params, progress, seed: 1.0, False
    reasons = [trial.reason for trial in player.submit(budget={"full_trainings": 20}).play(trials=6).trials]
    assert any("an earlier trial was expected to do as well" in (reason or "") for reason in reasons)
    assert not any("budget" in (reason or "") for reason in reasons)
