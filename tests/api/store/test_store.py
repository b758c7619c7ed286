"""The store and the queue's promises. Every test runs on SQLite and on Postgres."""

import json
import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import CheckConstraint, inspect, text

from holders import LEASE, NO_FILES, Holder, claim, put_code, submit
from sweepd import SweepSpec
from sweepd.errors import InputError, Refused
from sweepd.findings import Findings, LayerSample, Note, Split
from sweepd.protocol import ClaimRequest, Finish, Outcome, Report
from sweepd_api import sweeps
from sweepd_api.queue import attempts, claims, leases, steering
from sweepd_api.store import FileStore, Store
from sweepd_api.store.migrate import REVISION
from sweepd_api.store.schema import metadata


def race(database, barrier, results):
    store, taken = Store(database), []
    barrier.wait()
    while assignment := claim(store).assignment:
        taken.append((assignment.number, assignment.params["x"]))
        if len(taken) == 1:
            barrier.wait()  # so that no process can win the whole race alone
        outcome = Outcome(state="completed", value=1)
        attempts.finish(store, NO_FILES, Finish(token=assignment.token, sequence=1, outcome=outcome), LEASE)
    results.put(taken)


def open_together(database, barrier, results):
    barrier.wait()
    results.put(submit(Store(database)))


def in_processes(count, function, database):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sweepd_api.app", "sweepd_api.search.samplers", "alembic.command", "pytest"])
    barrier, results = context.Barrier(count), context.Queue()
    processes = [context.Process(target=function, args=(database, barrier, results), daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    return [results.get(timeout=120) for _ in processes]


@pytest.mark.slow
def test_eight_racing_processes_never_share_a_trial_and_run_each_cell_once(store, database):
    sweep = submit(store, 120, search="grid")
    taken = in_processes(8, race, database)
    assert sorted(pair for own in taken for pair in own) == [(n, n) for n in range(120)]
    assert all(taken)
    info = sweeps.read(store, sweep)
    assert (info.state, info.counts) == ("finished", {"completed": 120})


def test_servers_that_start_together_migrate_once(database):
    assert len(set(in_processes(4, open_together, database))) == 4


def test_the_budget_is_a_hard_cap_and_the_last_result_finishes_the_sweep(store):
    sweep = submit(store, parameters={"x": {"min": 0.0, "max": 1}}, budget={"trials": 2})
    first, second = Holder(store), Holder(store)
    first.finish(value=1)
    assert (claim(store).assignment, claim(store).idle, sweeps.read(store, sweep).state) == (None, False, "running")
    second.finish("oom", reason="Too big.")
    assert (claim(store).idle, sweeps.read(store, sweep).state) == (True, "finished")


def test_a_worker_gets_the_oldest_sweep_or_the_one_it_names(store):
    first, second = submit(store), submit(store, 2)
    assert [claim(store, wish).assignment.sweep for wish in (second, None, None)] == [second, first, second]
    with pytest.raises(Refused, match="no sweep `typo`"):
        claim(store, "typo")


def test_a_repeated_claim_report_or_result_is_applied_once(store):
    sweep = submit(store, 3)
    assert claim(store, request_id="same").assignment == claim(store, request_id="same").assignment
    holder = Holder(store)
    holder.report(3.0, 2.0, log="hello\n")
    attempts.report(store, holder.batch, LEASE)
    holder.finish()
    holder.finish("failed", reason="A repeat with another story.")
    assert (holder.curve(), holder.log()) == ([(0, 3.0), (1, 2.0)], "hello\n")
    assert sweeps.read(store, sweep).counts == {"completed": 1, "running": 1}


@pytest.mark.parametrize("ending", ["requeued", "retaken", "cancelled", "finished", "handed back", "forged"])
def test_only_a_trials_holder_can_write(store, ending):
    sweep = submit(store)
    holder = Holder(store)
    holder.report(5.0)
    if ending in ("requeued", "retaken"):
        holder.let_lease_run_out()
        leases.requeue_expired(store)
    if ending == "retaken":
        Holder(store)
    if ending == "cancelled":
        steering.cancel(store, sweep)
    if ending in ("finished", "handed back"):
        holder.finish("completed" if ending == "finished" else None)
    if ending == "forged":
        holder.token = "guess"

    before = holder.trial(), holder.curve(), holder.log()
    for write in (lambda: holder.report(0.0, log="late"), lambda: holder.finish(value=0.0)):
        with pytest.raises(Refused) as caught:
            write()
        assert caught.value.status == 409
    assert (holder.trial(), holder.curve(), holder.log()) == before


def test_a_heartbeat_renews_the_lease(store):
    submit(store)
    holder = Holder(store)
    with store.write() as tx:
        tx.attempts.update(tx.attempts.by_token(holder.token).id, expires_at=tx.now + 30)
    holder.report()
    with store.read() as tx:
        assert tx.attempts.by_token(holder.token).expires_at > tx.now + LEASE / 2


def test_a_trial_whose_worker_vanished_starts_again_at_no_cost(store):
    sweep = submit(store)
    first = Holder(store)
    first.report(5.0, 4.0, log="first\n")
    first.let_lease_run_out()
    with ThreadPoolExecutor(4) as rescuers:
        list(rescuers.map(leases.requeue_expired, [store] * 4))
    second = Holder(store)
    second.report(3.0)
    second.finish()
    assert (second.trial().number, second.trial().attempts, second.curve()) == (0, 2, [(0, 3.0)])
    assert second.log() == "first\n[sweepd] The worker w stopped answering, so the trial starts again.\n"
    assert sweeps.read(store, sweep).best.value == 3.0


def test_a_trial_is_lost_with_its_third_worker(store):
    sweep = submit(store)
    Holder(store).finish(None)
    for state in ("queued", "queued", "lost"):
        holder = Holder(store)
        holder.let_lease_run_out()
        leases.requeue_expired(store)
        assert holder.trial().state == state
    assert sweeps.read(store, sweep).state == "finished"


def test_no_lease_runs_out_while_the_server_keeps_its_workers_waiting(store):
    submit(store)
    holder, waits = Holder(store), [LEASE / 2]
    watcher = leases.LeaseWatcher(store, NO_FILES, LEASE, lambda: waits[0])
    watcher.check()
    for waits[0], state in [(LEASE / 2, "running"), (0, "queued")]:
        holder.let_lease_run_out()
        watcher.check()
        assert holder.trial().state == state


def test_a_claim_that_is_put_off_gets_only_what_it_was_given_before(store):
    submit(store)
    first, second = (ClaimRequest(id=name, worker="w") for name in "ab")
    given = claims.claim(store, NO_FILES, first, LEASE)
    assert claims.put_off(store, first, LEASE) == given
    assert claims.put_off(store, second, LEASE) == given.model_copy(update={"assignment": None})


def test_the_last_reports_come_with_the_result_and_are_stored_once(store):
    submit(store)
    holder = Holder(store)
    last = Report(values={"val_loss": (0, 0.5)}, position=1)
    finish = Finish(token=holder.token, sequence=1, outcome={"state": "completed"}, reports=[last], log="bye")
    for _ in range(2):
        attempts.finish(store, NO_FILES, finish, LEASE)
    with store.read() as tx:
        [trial] = tx.trials.of(holder.assignment.sweep)
    assert (trial.state, trial.value, trial.points, trial.log_size) == ("completed", 0.5, 1, 3)


def test_a_late_worker_keeps_a_trial_that_has_not_been_taken_from_it(store):
    submit(store)
    holder = Holder(store)
    holder.let_lease_run_out()
    holder.report(1.0)
    leases.requeue_expired(store)
    assert holder.trial().state == "running"


def test_a_server_that_lacks_a_sweeps_code_leaves_its_trials_alone(store, tmp_path):
    files = FileStore(tmp_path)
    sweep = sweeps.submit(
        store, files, SweepSpec(run="m:f", parameters={"x": 1}, code=put_code(files, b"zip")), None
    ).id
    assert claim(store).idle
    with pytest.raises(Refused, match="SWEEPD_FILES"):
        claim(store, sweep)
    assert claims.claim(store, files, ClaimRequest(id="c", worker="w"), LEASE).assignment.sweep == sweep


def test_cancelling_ends_what_is_under_way_and_keeps_the_rest(store):
    sweep = submit(store, 5)
    done, running, waiting = Holder(store), Holder(store), Holder(store)
    done.finish(value=1.0)
    waiting.finish(None)
    steering.cancel(store, sweep)
    steering.cancel(store, sweep)
    info = sweeps.read(store, sweep)
    assert (info.state, info.counts, info.best.number) == ("cancelled", {"completed": 1, "cancelled": 2}, 0)
    assert "cancelled" in running.trial().reason
    assert claim(store).idle


def test_a_finished_sweep_stays_finished(store):
    sweep = submit(store)
    Holder(store).finish(value=1.0)
    for change in (lambda: steering.cancel(store, sweep), lambda: steering.resume(store, NO_FILES, sweep)):
        with pytest.raises(Refused, match="has ended as `finished`"):
            change()


def test_a_paused_sweep_has_no_work_until_it_is_resumed(store):
    sweep = submit(store)
    steering.pause(store, sweep)
    assert (claim(store).assignment, claim(store).idle) == (None, True)
    steering.resume(store, NO_FILES, sweep)
    assert claim(store).assignment.number == 0


@pytest.mark.parametrize(
    ("summary", "reported", "returned", "state", "value"),
    [
        ("last", [3.0, 1.0, 2.0], None, "completed", 2.0),
        ("best", [3.0, 1.0, 2.0], None, "completed", 1.0),
        ("last", [3.0], 0.0, "completed", 0.0),
        ("last", [3.0], math.nan, "nan", None),
        ("best", [3.0, -math.inf], None, "nan", None),
        ("last", [], None, "failed", None),
    ],
)
def test_a_trial_completes_only_with_a_finite_value(store, summary, reported, returned, state, value):
    submit(store, metric={"summary": summary})
    holder = Holder(store)
    holder.report(*reported)
    holder.finish(value=returned)
    assert (holder.trial().state, holder.trial().value) == (state, value)


def test_a_misspelt_metric_is_told_what_was_reported(store):
    submit(store)
    holder = Holder(store)
    holder.report(1.0, name="valid_loss")
    holder.finish()
    assert holder.trial().reason == "It never reported `val_loss`, only `valid_loss`; did you mean `valid_loss`?"


@pytest.mark.parametrize(("goal", "number"), [("minimize", 3), ("maximize", 2)])
def test_only_a_completed_trial_can_be_best(store, goal, number):
    sweep = submit(store, 5, metric={"goal": goal})
    for value, state in [(-9.0, "pruned"), (9.0, "pruned")]:
        holder = Holder(store)
        holder.report(value)
        holder.finish(state, reason="Outranked.")
    info = sweeps.read(store, sweep)
    assert (info.best, info.reason) == (None, "No trial has completed yet (2 pruned). Trial 0: Outranked.")
    for value in (2.0, 1.0, 1.0):
        Holder(store).finish(value=value)
    assert sweeps.read(store, sweep).best.number == number


def test_a_verdict_is_stored_and_repeated(store):
    submit(store, 2, pruner="asha")
    leader, laggard = Holder(store), Holder(store)
    assert leader.report(1.0, length=9, verdict_due=True) is None
    verdict = laggard.report(2.0, length=9, verdict_due=True)
    leader.finish("failed", reason="Gone, so it is no longer a rival.")
    assert verdict.state == "pruned"
    assert laggard.report(0.0, length=9, verdict_due=True) == laggard.report() == verdict


def test_trials_are_compared_at_equal_progress_not_at_equal_steps(store):
    submit(store, 2, pruner="asha")
    few_steps, many_steps = Holder(store), Holder(store)
    few_steps.report(5.0, 1.0, 1.0, length=9, verdict_due=True)
    assert many_steps.report(9.0, 9.0, 9.0, 4.0, length=36, verdict_due=True) is None


def test_the_first_completed_trial_gives_bare_reports_their_length(store):
    sweep = submit(store, 3, pruner="asha")
    first = Holder(store)
    first.report(*[1.0] * 9)
    first.finish()
    second, third = Holder(store), Holder(store)
    assert (first.assignment.rules.length, second.assignment.rules.length) == (None, 9)
    assert second.report(2.0, verdict_due=True).state == "pruned"
    assert sweeps.read(store, sweep).warnings == []
    third.report(*[1.0] * 4)
    third.finish()
    assert "differ in length (from 4 to 9)" in sweeps.read(store, sweep).warnings[0]


def test_a_parameter_is_called_unread_only_if_no_completed_trial_read_it(store):
    sweep = submit(store, parameters={"a": [1, 2], "b": [1, 2], "constant": 1})
    Holder(store).finish(value=1.0, unread=["a", "b", "constant"])
    Holder(store).finish(value=1.0, unread=["b", "constant"])
    assert [warning[:3] for warning in sweeps.read(store, sweep).warnings] == ["`b`"]


def test_time_left_comes_from_the_trials_so_far(store):
    sweep = submit(store, 4)
    assert sweeps.read(store, sweep).seconds_left is None
    Holder(store).finish(value=1.0)
    with store.write() as tx:
        [trial] = tx.trials.of(sweep)
        tx.attempts.update(tx.attempts.of(trial.id)[0].id, seconds=100)
    assert sweeps.read(store, sweep).seconds_left == pytest.approx(300)


def test_awkward_values_come_back_as_they_went_in(store):
    value = {"z": 1e22, "a": [2**63, 1.0, None, "é'; --"]}
    submit(store, parameters={"x": {"value": value}})
    holder = Holder(store)
    holder.position = 2**40
    holder.report(math.nan, math.inf, -math.inf, 5e-324, name="odd\0", log="a\0b\ud800")
    assert json.dumps(holder.trial().params) == json.dumps({"x": value})
    assert repr(holder.curve("odd\ufffd")) == repr(list(enumerate([math.nan, math.inf, -math.inf, 5e-324], 2**40)))
    assert holder.log() == "a\ufffdb?"


def test_the_database_itself_refuses_a_second_holder_or_a_death_without_a_reason(store):
    sweep = submit(store)
    Holder(store)
    attempt = {"number": 2, "token": "t", "claim_id": "c", "worker": "w", "started_at": 0, "expires_at": 0}
    for breach in (
        lambda tx, trial: tx.attempts.add(trial_id=trial.id, **attempt),
        lambda tx, trial: tx.trials.update(trial.id, state="nan", ended_at=1),
        lambda tx, trial: tx.trials.update(trial.id, state="completed", ended_at=1),
    ):
        with pytest.raises(Exception, match=r"(?i)unique constraint|check constraint"), store.write() as tx:
            breach(tx, tx.trials.of(sweep)[0])


def test_findings_are_merged_once_and_belong_to_the_latest_attempt(store):
    sweep = submit(store)
    first = Holder(store)
    sample = LayerSample(update=1, grad_norm={"a\0": math.nan}, update_ratio={})
    notes = [Note(kind="a", message=text, evidence={"x": math.inf, "\ud800": "\0"}) for text in ("old", "new")]
    split = Split(batch_size=1, accumulation_steps=2)
    first.report(findings=[Findings(notes=notes[:1], layers=sample, split=split), Findings(notes=notes[1:])])
    attempts.report(store, first.batch, LEASE)
    trial = sweeps.trial(store, sweep, 0)
    assert (trial.notes, trial.split, len(sweeps.layers(store, sweep, 0, None, 9).items)) == (notes[1:], split, 1)
    for fits_uncut, shown in [(True, None), (False, split)]:
        first.report(findings=[Findings(split=split, fits_uncut=fits_uncut)])
        assert first.trial().split == shown
    first.finish(None)
    Holder(store).finish("oom", reason="Full.", diagnosis={"cause": "leak", "rate": math.nan})
    trial = sweeps.trial(store, sweep, 0)
    assert (trial.notes, trial.split, sweeps.layers(store, sweep, 0, None, 9).items) == ([], None, [])
    assert trial.diagnosis == {"cause": "leak", "rate": "NaN"}


def test_the_migrations_build_the_schema_that_the_code_uses(store):
    config = Config()
    config.set_main_option("script_location", "sweepd_migrations:.")
    assert ScriptDirectory.from_config(config).get_current_head() == REVISION
    with store.read() as tx:
        assert compare_metadata(MigrationContext.configure(tx._connection), metadata) == []
        for name, table in metadata.tables.items():
            checks = {check["name"] for check in inspect(tx._connection).get_check_constraints(name)}
            assert checks == {each.name for each in table.constraints if isinstance(each, CheckConstraint)}


def test_a_database_from_a_newer_release_is_refused_and_closed(store, database):
    with store.write() as tx:
        tx._connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="from a newer sweepd") as refusal:
        Store(database)
    refused = next(entry.locals["self"] for entry in refusal.traceback if entry.name == "__init__")
    assert (refused._writer.pool.checkedin(), refused._writer.pool.checkedout()) == (0, 0)


def test_sqlite_is_refused_on_a_network_file_system(tmp_path, monkeypatch):
    mounts = {"/": "ext4", f"{tmp_path}/home": "nfs4", f"{tmp_path}/home/scratch": "xfs"}
    partitions = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    with pytest.raises(InputError, match=r"network file system \(nfs4\).*--db"):
        Store(f"{tmp_path}/home/sweeps.db")
    Store(f"{tmp_path}/home/scratch/sweeps.db").close()
