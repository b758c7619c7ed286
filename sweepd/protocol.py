"""What travels over the REST API. JSON has no NaN, so it is "NaN", "Infinity" or "-Infinity" there."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from sweepd.findings import Evidence, Findings, Note, Split
from sweepd.spec import Metric, SweepSpec
from sweepd.text import storable

MAX_REPORTS_PER_BATCH = 2_000
MAX_FINDINGS_PER_BATCH = 10
MAX_LOG_PER_BATCH = 250_000  # characters

SweepState = Literal["running", "paused", "finished", "failed", "cancelled"]
EndState = Literal["completed", "pruned", "diverged", "nan", "oom", "hung", "crashed", "failed", "lost", "cancelled"]
TrialState = Literal["queued", "running", "paused", EndState]
END_STATES: tuple[EndState, ...] = get_args(EndState)
TRIAL_STATES: tuple[TrialState, ...] = (*END_STATES, "running", "paused", "queued")

_STORABLE = BeforeValidator(lambda value: storable(value) if isinstance(value, str) else value)
Label = Annotated[str, Field(min_length=1, max_length=200), _STORABLE]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, le=1e30)]
Item = TypeVar("Item")


class Message(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


# What people read


class Page(Message, Generic[Item]):
    items: list[Item]
    next: int | None = Field(description="Pass this as `after` for the next page; null on the last.")


class TrialInfo(Message):
    number: int
    state: TrialState
    params: dict[str, Any]
    value: float | None = Field(description="The sweep's metric; final only once the trial has completed.")
    reason: str | None
    diagnosis: dict[str, Any] | None = Field(description="Its `cause` of death, `advice`, and the evidence.")
    notes: list[Note]
    split: Split | None = Field(description="What ran, if its batches had to be cut to fit in memory.")
    attempts: int
    progress: float | None = Field(description="The share of a full training done, where that is known.")
    metrics: dict[str, float] = Field(description="The latest value of everything that was reported.")
    worker: str | None
    started_at: datetime
    ended_at: datetime | None

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters as they ran: with the split, if there was one."""
        return self.params | (self.split.model_dump() if self.split else {})


class SweepInfo(Message):
    id: str
    name: str
    state: SweepState
    best: TrialInfo | None
    reason: str | None = Field(description="Why the sweep failed, or has no best trial.")
    counts: dict[TrialState, int]
    max_trials: int
    seconds_left: float | None
    warnings: list[str]
    spec: SweepSpec
    created_at: datetime
    ended_at: datetime | None

    @property
    def ended_trials(self) -> int:
        return sum(self.counts.get(state, 0) for state in END_STATES)


class Curve(Message):
    """One trial's curve, thinned for drawing."""

    trial: int
    progress: list[float]
    values: list[float]


class CodeReceipt(Message):
    id: str


class Health(Message):
    version: str
    instance: str


# What workers say and hear


class ClaimRequest(Message):
    id: Label = Field(description="Chosen by the worker, so that a repeated request claims one trial.")
    worker: Label
    sweep: Label | None = None


class Rules(Message):
    """What a trial must know to tell when a verdict is due."""

    metric: Metric
    rungs: list[float] = Field(description="The shares of a full training at which trials are compared.")
    length: float | None = Field(description="A full training's length, for trials that declare none.")
    stops_divergence: bool


class Assignment(Message):
    token: str = Field(description="Proves that a write belongs to this attempt.")
    lease_seconds: float
    sweep: str
    number: int
    params: dict[str, Any]
    seed: int
    run: str
    code: str | None
    data: dict[str, str]
    env: dict[str, str]
    rules: Rules


class Claim(Message):
    assignment: Assignment | None
    idle: bool = Field(description="No sweep that this worker could serve has work left.")


class Report(Message):
    values: dict[Label, tuple[Count, float]] = Field(description="Each name's step and value.")
    position: Amount = Field(description="Samples seen, steps done, the epoch, or the metric's report count.")
    length: Annotated[Amount, Field(gt=0)] | None = Field(None, description="The last position, if declared.")


class Write(Message):
    token: Label
    sequence: Count = Field(description="Rises with each write of an attempt; a repeat is applied once.")


class Batch(Write):
    """Renews the lease, and so is the heartbeat when it is empty."""

    reports: list[Report] = Field([], max_length=MAX_REPORTS_PER_BATCH)
    log: Annotated[str, Field(max_length=MAX_LOG_PER_BATCH), _STORABLE] = ""
    findings: list[Findings] = Field([], max_length=MAX_FINDINGS_PER_BATCH)
    verdict_due: bool = False


class Verdict(Message):
    state: Literal["pruned", "diverged"]
    reason: str


class Receipt(Message):
    stop: Verdict | None


class Outcome(Message):
    state: Literal["completed", "pruned", "diverged", "nan", "oom", "crashed", "failed"]
    reason: Annotated[str, Field(max_length=2_000), _STORABLE] | None = None
    diagnosis: Evidence | None = None
    value: float | None = Field(None, description="The number that the training function returned.")
    unread: list[Label] = Field([], description="The parameters that the code never looked at.")


class Finish(Write):
    outcome: Outcome | None = Field(description="Null hands the trial back, to be run again.")
