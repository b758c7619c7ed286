"""The messages between a worker and the server."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from sweepd.findings import Evidence, Findings, Split
from sweepd.protocol.base import (
    STORABLE,
    Amount,
    Count,
    Device,
    Label,
    Manifest,
    Message,
    Sentence,
    StoredFile,
    Weights,
)
from sweepd.spec import Metric
from sweepd.spec.parameters import LENGTH
from sweepd.spec.sections import Checkpoints, Resources, Resume, StallTimeout

# Raised when a worker and a server could misunderstand each other. A field that may be ignored needs no new one.
# 2 brought Optuna objectives, scripts that resume, and batches that are split between attempts.
# 3 brought forks, several objectives, and `checkpoints.keep_files`.
PROTOCOL, OLDEST_PROTOCOL = 3, 1

HEARTBEAT_SECONDS = 2  # also how soon a silent trial hears that it was cancelled
PREVIEW = "decay_preview"  # the sweep's metric for the mean of the recent weights, which `fit` reports at a rung
MAX_METRIC_NAMES = 1_000  # for a trial, beside its memory curves
MAX_REPORTS_PER_BATCH = 2_000
MAX_POINTS_PER_BATCH = 20_000
MAX_FINDINGS_PER_BATCH = 10
MAX_LOG_PER_BATCH = 250_000  # characters


class Capacity(Message):
    """What a worker has. It claims only while it has a slot free."""

    gpus: Count = Field(0, description="The most that it can give one trial.")
    free_devices: Count = Field(1, description="Those of them with no trial; a worker with no GPU is one device.")
    host_memory: Count | None = None
    memory_left: Count = Field(2**62, description="Less the `resources.host_memory` of its trials.")
    protocol: Count = Field(1, description="It is given no sweep that needs a later one.")


class Presence(Message):
    worker: Label
    sweep: Label | None = None
    problem: Sentence | None = Field(None, description="Why it cannot run trials just now.")
    leaving: bool = False
    device: Device | None = None
    capacity: Capacity = Capacity()


class Checkpoint(Message):
    step: Count = Field(description="The optimizer steps of `fit`, or the steps of `steps`, that were done.")
    serial: Count = Field(description="That of the first report after it.")
    state: StoredFile
    files: Manifest = Field({})
    optimizer_steps: Count | None = Field(None, description="If `step` counts something else.")
    parent: Count | None = Field(
        None, exclude_if=lambda number: number is None, description="The other trial that saved it, if it is forked."
    )

    @property
    def stored_files(self) -> list[StoredFile]:
        return [self.state, *self.files.values()]


class Joining(Message):
    """Asks for a trial that could be fused with one that the worker already has."""

    token: Label = Field(description="Of the group's first attempt.")
    size: Count = Field(description="The most members that the group may have.")
    same: list[str] = Field([], max_length=1_000, description="The hyperparameters that all members must agree on.")


class ClaimRequest(Message):
    id: Label = Field(description="Chosen by the worker, so that a repeated request claims one trial.")
    worker: Label
    sweep: Label | None = None
    device: Device | None = None
    capacity: Capacity = Capacity()
    joins: Joining | None = None


class Fusion(Message):
    """How a trial may be fused with others."""

    most: int = Field(description="The most members that its group may have.")
    measures: bool = Field(description="The worker is to find the fastest size up to that.")
    values: dict[str, Any] = Field(description="Its hyperparameters, without their groups, and its seed.")
    same: list[str] = Field(description="Those that are likely to change the model or the batches.")


class Rules(Message):
    """What a trial must know to tell when a verdict is due."""

    metric: Metric
    rungs: list[float] = Field(description="The shares of a full training at which trials are compared.")
    bands: list[int] = Field([], description="Or else, the counts of the metric's reports at which they are.")
    length: float | None = Field(description="A full training's length, for trials that declare none.")
    stops_divergence: bool
    preview_bytes: int = Field(
        0, description="The host memory that `fit` may use to report a `decay_preview` at rungs."
    )


class Assignment(Message):
    token: str = Field(description="Proves that a write belongs to this attempt.")
    lease_seconds: float
    sweep: str
    number: int
    params: dict[str, Any]
    seed: int
    run: str | None
    is_objective: bool = Field(False, description="`run` is an Optuna objective, and `params` are proposals for it.")
    fixed: list[str] = Field([], description="Those of the proposals that were asked for, by `start_with`.")
    command: list[str] | None = None
    resume: Resume | bool = False
    cwd: str | None = None
    hook: bool = True
    wandb: Literal["stand-in", "real"] | None = None
    preload: list[str] = Field([])
    code: str | None
    data: dict[str, str]
    env: dict[str, str]
    rules: Rules
    attempt: int = 1
    runs_alone: bool = Field(False, description="It must not share its device.")
    checkpoint: Checkpoint | None = Field(None, description="Where to carry on from.")
    saves_last: bool = Field(False, description="It is to save its last step, for a fork.")
    changed: list[str] = Field([], description="Those of `params` that were given by hand, or differ from a parent's.")
    by_hand: list[str] = Field(
        [], description="Those of `params` that the sweep lacks. They win over `fit`'s arguments."
    )
    objectives: list[str] = Field([], description="The names for a tuple that the function returns.")
    split: Split | None = Field(None, description="Those of `params` that may be changed if memory runs out.")
    is_split: bool = Field(False, description="They have been.")
    split_obstacle: Sentence | None = Field(None, description="Why they must not be.")
    checkpoints: Checkpoints = Checkpoints()
    resources: Resources = Resources()
    stall_timeout: StallTimeout = "auto"
    fusion: Fusion | None = None

    @property
    def is_forking(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.parent is not None

    @property
    def is_only_longer(self) -> bool:
        return all(map(LENGTH.search, self.changed))

    @property
    def processes(self) -> int:
        return self.resources.processes or (1 if self.command else self.resources.gpus or 1)


class Claim(Message):
    assignment: Assignment | None
    idle: bool = Field(description="No sweep that this worker could serve has work left.")
    set_aside: str | None = Field(None, description="Why it is given nothing from a sweep that has work.")
    pace: float = Field(0, description="The least seconds to leave between calls, when there are many workers.")


class Report(Message):
    values: dict[Label, tuple[Count, float]] = Field(fail_fast=True, description="Each name's step and value.")
    position: Amount = Field(description="Samples seen, steps done, the epoch, or the metric's report count.")
    length: Annotated[Amount, Field(gt=0)] | None = Field(None, description="The last position, if declared.")
    serial: Count = Field(0, description="Counts the trial's reports, and goes back with it when it resumes.")
    seconds: Amount = Field(0, description="How long the trial had run, over all of its attempts.")
    replaces: list[Label] = Field(
        [],
        max_length=100,
        exclude_if=lambda names: not names,
        description="Names that the hook has recorded so far, and that the training now reports itself.",
    )


class Write(Message):
    token: Label
    sequence: Count = Field(description="Rises with each write of an attempt; a repeat is applied once.")
    reports: list[Report] = Field([], max_length=MAX_REPORTS_PER_BATCH)
    log: Annotated[str, Field(max_length=MAX_LOG_PER_BATCH), STORABLE] = ""
    findings: list[Findings] = Field([], max_length=MAX_FINDINGS_PER_BATCH)
    start_seconds: Amount | None = Field(None, description="From the claim to the first step.")
    acknowledged: Count = Field(0, description="The `sequence` of the last write that the server has answered.")
    heartbeat_seconds: Amount | None = Field(
        None, description="How often the worker calls. A silence of four times this, or of a lease, is not charged."
    )
    share: float = Field(1, ge=0, le=1, description="Its part of the time since its last write, in a fused group.")

    @model_validator(mode="after")
    def _limit_points(self) -> Self:
        if sum(len(report.values) for report in self.reports) > MAX_POINTS_PER_BATCH:
            raise ValueError(f"expected at most {MAX_POINTS_PER_BATCH:,} points; send them in several batches.")
        return self


class Batch(Write):
    """Renews the lease, and so is the heartbeat when it is empty."""

    verdict_due: bool = False
    can_pause: bool = False
    device: Device | None = None


class Verdict(Message):
    state: Literal["pruned", "diverged", "paused"]
    reason: str


class Receipt(Message):
    stop: Verdict | None
    is_out_of_time: bool = Field(False, description="It is to stop and complete, with its value as it stands.")
    pace: float = Field(0, description="As in a claim. A verdict or a result need not wait for it.")


class Outcome(Message):
    state: Literal["completed", "pruned", "diverged", "nan", "oom", "hung", "crashed", "failed"]
    reason: Sentence | None = None
    diagnosis: Evidence | None = None
    value: float | None = Field(None, description="What the function returned, or the script's score.")
    is_cut_short: bool = Field(False, description="It completed before the end of a full training.")
    unread: list[Label] = Field([], max_length=1_000, description="The hyperparameters that the code never looked at.")
    at_setup: bool = Field(False, description="It failed on an import or a path, as any trial might on that worker.")

    is_caught: bool | None = Field(
        None, description="Whether `catch` has its objective's exception. If not, the sweep pauses."
    )

    def replaces(self, earlier: "Outcome | None") -> bool:
        """A trial's first outcome stands, but a later one may explain its divergence or its NaN."""
        if earlier is None:
            return True
        is_explained = self.state == "diverged" or (self.state == "nan" and not earlier.diagnosis)
        return bool(self.diagnosis) and self.state == earlier.state and is_explained


class Finish(Write):
    outcome: Outcome | None = Field(description="Null requeues the trial.")
    why: Sentence | None = Field(None, description="Why it is requeued, if not because the worker is stopping.")
    pauses: bool = Field(False, description="The attempt ends because the trial was told to pause.")
    needs_room: bool = Field(False, description="It ran out of memory that others were using.")
    max_group: Annotated[Count, Field(ge=1)] | None = Field(
        None, description="It leaves a fused group through no fault of its own, to run in one of at most this size."
    )
    bad_checkpoint: bool = Field(False, description="The one that it was given cannot be used.")
    cannot_resume: bool = Field(False, description="The script did not go on from it, and would not from another.")
    batch_size: Annotated[Count, Field(ge=1)] | None = Field(None, description="Run it again with this, to fit.")
    split_obstacle: Sentence | None = Field(None, description="Run it again as it was asked for, for this reason.")
    files: Manifest | None = Field(None, description="What is in `trial.dir`; null leaves what the server has.")
    weights: Weights | None = None
    checkpoint: Checkpoint | None = Field(None, description="Of a completed trial's last step. It is only ever forked.")


class NewCheckpoint(Message):
    """Sent once its files are uploaded, and the reports before it are stored."""

    token: Label
    checkpoint: Checkpoint
