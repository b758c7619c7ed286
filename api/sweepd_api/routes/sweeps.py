"""Routes that submit, control and read sweeps, and that read their trials."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import BeforeValidator

from sweepd import metadata
from sweepd.findings import LayerSample
from sweepd.metadata import Metadata
from sweepd.protocol import (
    Assignment,
    AttemptInfo,
    Count,
    Digest,
    Event,
    Page,
    Resumption,
    Role,
    SweepInfo,
    SweepState,
    TrialFiles,
    TrialInfo,
    TrialState,
)
from sweepd.protocol.report import SweepReport
from sweepd.protocol.sweeps import ImportedStudy, NewFork, NewReplay, NewTrial, Stage, Storage
from sweepd.spec import SweepSpec
from sweepd.spec.size import within_limits
from sweepd_api import sweeps
from sweepd_api.display.html import report_file
from sweepd_api.queue import checkpoints, steering, workers
from sweepd_api.routes import transfers
from sweepd_api.routes.context import (
    ADMINS,
    READERS,
    SUBMITTERS,
    After,
    Limit,
    ReadersRole,
    RequestId,
    Server,
    Text,
    ThisServer,
)
from sweepd_api.store.files import trial_key

MAX_SWEEP_BYTES, MAX_STUDY_BYTES = 4_000_000, 50_000_000

Search = Annotated[
    Text | None, Query(max_length=200, description="Words to find in the name, description, tags or notes.")
]
Tags = Annotated[list[Text] | None, Query(max_length=metadata.MAX_TAGS, description="Tags that it must all have.")]

router = APIRouter(prefix="/sweeps", tags=["sweeps"])
trials_router = APIRouter(prefix="/sweeps/{sweep_id}", tags=["trials"], dependencies=[READERS])


@router.post("", status_code=201, dependencies=[SUBMITTERS], max_body_size=MAX_SWEEP_BYTES)
def submit_sweep(
    server: ThisServer,
    spec: Annotated[SweepSpec, BeforeValidator(within_limits)],
    source: Annotated[Text | None, Query(description="Where the sweep came from, to find it by later.")] = None,
    request_id: RequestId = None,
) -> SweepInfo:
    """Starts a sweep. The body is the sweep file as JSON, with `code` null or the id of an uploaded archive."""
    return sweeps.submit(server.store, server.files, spec, source, request_id)


@router.post("/import", status_code=201, dependencies=[SUBMITTERS], max_body_size=MAX_STUDY_BYTES)
def import_study(server: ThisServer, study: ImportedStudy, request_id: RequestId = None) -> SweepInfo:
    """Stores an Optuna study as a finished sweep, to look at or to name as a `warm_start`."""
    return sweeps.import_study(server.store, study, request_id)


@router.post("/{sweep_id}/cancel", dependencies=[SUBMITTERS])
def cancel_sweep(server: ThisServer, sweep_id: Text) -> SweepInfo:
    """Ends the sweep and its running trials. The results so far stay."""
    steering.cancel(server.store, sweep_id)
    checkpoints.remove_orphans(server.store, server.files)
    return sweeps.read(server.store, sweep_id)


@router.post("/{sweep_id}/pause", dependencies=[SUBMITTERS])
def pause_sweep(server: ThisServer, sweep_id: Text) -> SweepInfo:
    """Gives workers no more of the sweep's trials until it is resumed."""
    steering.pause(server.store, sweep_id)
    return sweeps.read(server.store, sweep_id)


@router.post("/{sweep_id}/resume", dependencies=[SUBMITTERS])
def resume_sweep(server: ThisServer, sweep_id: Text, changes: Resumption | None = None) -> SweepInfo:
    steering.resume(server.store, server.files, sweep_id, changes.code if changes else None)
    return sweeps.read(server.store, sweep_id)


@router.post("/{sweep_id}/trials", status_code=201, dependencies=[SUBMITTERS], max_body_size=MAX_SWEEP_BYTES)
def add_trial(server: ThisServer, sweep_id: Text, trial: NewTrial, request_id: RequestId = None) -> TrialInfo:
    """Queues a configuration beyond the budget, even outside the ranges. A finished sweep runs again."""
    best = sweeps.read(server.store, sweep_id).best
    number = steering.add(server.store, sweep_id, trial.params, best.params if best else {}, request_id)
    return sweeps.trial(server.store, sweep_id, number)


@router.post("/{sweep_id}/trials/{number}/retry", status_code=201, dependencies=[SUBMITTERS])
def retry_trial(server: ThisServer, sweep_id: Text, number: Count, request_id: RequestId = None) -> TrialInfo:
    """Queues a new trial with the same hyperparameters, beyond the budget. A finished sweep runs again."""
    return sweeps.trial(server.store, sweep_id, steering.retry(server.store, sweep_id, number, request_id))


@router.post(
    "/{sweep_id}/trials/{number}/fork", status_code=201, dependencies=[SUBMITTERS], max_body_size=MAX_SWEEP_BYTES
)
def fork_trial(
    server: ThisServer, sweep_id: Text, number: Count, fork: NewFork, request_id: RequestId = None
) -> TrialInfo:
    """Queues a trial that goes on from this one's last checkpoint, beyond the budget. A finished sweep runs again."""
    return sweeps.trial(server.store, sweep_id, steering.fork(server.store, sweep_id, number, fork, request_id))


@router.post("/{sweep_id}/trials/{number}/replay", status_code=201, dependencies=[SUBMITTERS])
def replay_trial(
    server: ThisServer, sweep_id: Text, number: Count, replay: NewReplay | None = None, request_id: RequestId = None
) -> TrialInfo:
    """Queues the first stage of a population member's schedule, from scratch. Each later stage is a fork."""
    first = steering.replay(server.store, sweep_id, number, replay.seed if replay else None, request_id)
    return sweeps.trial(server.store, sweep_id, first)


@router.patch("/{sweep_id}/trials/{number}", dependencies=[SUBMITTERS], max_body_size=MAX_SWEEP_BYTES)
def annotate_trial(server: ThisServer, sweep_id: Text, number: Count, changes: Metadata) -> TrialInfo:
    """Replaces any of the trial's `name`, `description`, `tags` and `notes`."""
    steering.annotate(server.store, sweep_id, number, changes)
    return sweeps.trial(server.store, sweep_id, number)


@router.get("/{sweep_id}/storage", dependencies=[READERS])
def read_storage(server: ThisServer, sweep_id: Text, keep: Count = 3) -> Storage:
    """Says how much the trials have stored, and how much of it belongs to ended trials outside the best `keep`."""
    return sweeps.storage(server.store, sweep_id, keep)


@router.delete("/{sweep_id}/storage", dependencies=[ADMINS])
def clean_storage(server: ThisServer, sweep_id: Text, keep: Count) -> Storage:
    """Removes the files, weights and checkpoints of the ended trials outside the best `keep`, for good."""
    return steering.clean(server.store, server.files, sweep_id, keep)


@router.patch("/{sweep_id}", dependencies=[SUBMITTERS], max_body_size=MAX_SWEEP_BYTES)
def edit_sweep(server: ThisServer, sweep_id: Text, changes: dict[str, Any]) -> SweepInfo:
    """Changes any of `parameters`, `constraints`, `search`, `budget`, `concurrency`, `fuse`, `priority` and `confirm`.

    It also changes the `description`, `tags` and `notes`, even of a sweep that has ended.
    """
    steering.edit(server.store, sweep_id, changes)
    return sweeps.read(server.store, sweep_id)


@router.delete("/{sweep_id}", status_code=204, dependencies=[ADMINS])
def delete_sweep(server: ThisServer, sweep_id: Text) -> None:
    """Removes a sweep that is not running, with its trials and files, for good."""
    steering.delete(server.store, server.files, sweep_id)


@router.get("")
def list_sweeps(
    server: ThisServer,
    role: ReadersRole,
    name: Text | None = None,
    source: Text | None = None,
    state: SweepState | None = None,
    search: Search = None,
    tag: Tags = None,
    after: After = None,
    limit: Limit = 50,
) -> Page[SweepInfo]:
    """Lists sweeps, newest first."""
    page = sweeps.newest(server.store, after, limit, _query(tag, search), name=name, source=source, state=state)
    return Page(items=[_as_seen_by(server, role, sweep) for sweep in page.items], next=page.next)


@router.get("/{sweep_id}")
def read_sweep(server: ThisServer, role: ReadersRole, sweep_id: Text) -> SweepInfo:
    return _as_seen_by(server, role, sweeps.read(server.store, sweep_id))


@router.get("/{sweep_id}/events", dependencies=[READERS])
def list_events(
    server: ThisServer, sweep_id: Text, trial: Count | None = None, after: After = None, limit: Limit = 200
) -> Page[Event]:
    """Lists what has happened to the sweep, or to one of its trials, oldest first."""
    return sweeps.events(server.store, sweep_id, trial, after, limit)


@router.get("/{sweep_id}/report", dependencies=[READERS], response_model=SweepReport)
def read_report(
    server: ThisServer, sweep_id: Text, format: Literal["json", "text", "markdown", "html"] = "json"
) -> SweepReport | Response:
    """Says what the sweep has learned so far."""
    from sweepd_api.report import report  # here, so that other reads do not wait for SciPy

    found = report(server.store, sweep_id)
    if format == "html":
        return HTMLResponse(report_file(server.store, found), headers=transfers.AS_DOWNLOAD)
    if format == "json":
        return found
    content, kind = (found.text(), "text/plain") if format == "text" else (found.markdown(), "text/markdown")
    return Response(content, media_type=kind, headers={"X-Content-Type-Options": "nosniff"})


@trials_router.get("/trials")
def list_trials(
    server: ThisServer,
    sweep_id: Text,
    state: Annotated[list[TrialState] | None, Query()] = None,
    search: Search = None,
    tag: Tags = None,
    after: After = None,
    limit: Limit = 200,
) -> Page[TrialInfo]:
    """Lists trials in order of their numbers. `after` is a trial's number."""
    return sweeps.trials(server.store, sweep_id, state, after, limit, _query(tag, search))


@trials_router.get("/trials/{number}")
def read_trial(server: ThisServer, sweep_id: Text, number: Count) -> TrialInfo:
    return sweeps.trial(server.store, sweep_id, number)


@trials_router.get("/trials/{number}/schedule")
def read_schedule(server: ThisServer, sweep_id: Text, number: Count) -> Page[Stage]:
    """Gives the hyperparameters of the trial's ancestors and then its own, each with the step that they began at."""
    return sweeps.schedule(server.store, sweep_id, number)


@trials_router.get("/trials/{number}/curve")
def read_curve(
    server: ThisServer,
    sweep_id: Text,
    number: Count,
    name: Text,
    attempt: Annotated[Count | None, Query(description="Give all of this attempt's points, replaced or not.")] = None,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Page[tuple[int, float]]:
    """Gives every `[step, value]` of one metric in the order reported, without the points that a resume replaced."""
    return sweeps.curve(server.store, sweep_id, number, name, after, limit, attempt)


@trials_router.get("/trials/{number}/layers")
def read_layers(
    server: ThisServer, sweep_id: Text, number: Count, after: After = None, limit: Limit = 50
) -> Page[LayerSample]:
    """Gives each layer's gradient norm and update-to-weight ratio, at some of the optimizer steps of `trial.fit`."""
    return sweeps.layers(server.store, sweep_id, number, after, limit)


@trials_router.get("/trials/{number}/log")
def read_log(server: ThisServer, sweep_id: Text, number: Count, after: After = None, limit: Limit = 200) -> Page[str]:
    """Gives what the trial printed, in chunks of text to be joined."""
    return sweeps.log(server.store, sweep_id, number, after, limit)


@trials_router.get("/trials/{number}/attempts")
def list_attempts(
    server: ThisServer, sweep_id: Text, number: Count, after: After = None, limit: Limit = 200
) -> Page[AttemptInfo]:
    return sweeps.attempts(server.store, sweep_id, number, after, limit)


@trials_router.get("/trials/{number}/files")
def list_files(server: ThisServer, sweep_id: Text, number: Count) -> TrialFiles:
    """Lists the trial's files. Until the trial has ended, they are those of its latest checkpoint."""
    return sweeps.files(server.store, sweep_id, number)


@trials_router.get(
    "/trials/{number}/files/{file_id}", response_class=StreamingResponse, responses=transfers.GIVES_A_FILE
)
def download_file(server: ThisServer, sweep_id: Text, number: Count, file_id: Digest) -> StreamingResponse:
    sweeps.trial(server.store, sweep_id, number)
    key = trial_key(sweep_id, number, file_id)
    advice = "check its SWEEPD_FILES, and that its database was not restored without the files of the same moment"
    return transfers.send(server.files, key, f"The server lacks that file of trial {number}; {advice}.")


@trials_router.get("/trials/{number}/assignment", dependencies=[SUBMITTERS])
def read_assignment(server: ThisServer, sweep_id: Text, number: Count) -> Assignment:
    """Gives what a worker would need to run the trial from its start, without a token. `sweepd rerun` uses it."""
    from sweepd_api.queue import claims  # here, so that other reads do not wait for Optuna

    return claims.for_rerun(server.store, sweep_id, number)


def _query(tags: list[str] | None, search: str | None) -> metadata.Query:
    return metadata.Query.model_construct(tags=tags or [], search=search)


def _as_seen_by(server: Server, role: Role, sweep: SweepInfo) -> SweepInfo:
    sweep.waiting = workers.why_waiting(server.store, server.files, sweep, server.lease)
    return sweeps.without_secrets(sweep) if role == "viewer" else sweep
