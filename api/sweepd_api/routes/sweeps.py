"""Submitting, reading and steering sweeps."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import AfterValidator

from sweepd.findings import LayerSample
from sweepd.protocol import Count, Curve, Page, SweepInfo, TrialInfo, TrialState
from sweepd.spec import SweepSpec
from sweepd.text import storable
from sweepd_api import sweeps
from sweepd_api.queue import transitions
from sweepd_api.routes.context import HasToken, ThisServer, allow_reader, require_token

Text = Annotated[str, AfterValidator(storable)]
After = Annotated[int | None, Query(ge=0, lt=2**63, description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1_000)]

reading = APIRouter(prefix="/sweeps", tags=["sweeps"], dependencies=[Depends(allow_reader)])
steering = APIRouter(prefix="/sweeps", tags=["sweeps"], dependencies=[Depends(require_token)])


@steering.post("", status_code=201)
def submit_sweep(
    server: ThisServer,
    spec: SweepSpec,
    source: Annotated[Text | None, Query(description="Where it came from, to find it by later.")] = None,
) -> SweepInfo:
    """The body is the sweep file as JSON, with `code` null or the id of an uploaded archive."""
    return sweeps.submit(server.store, server.files, spec, source)


@steering.post("/{sweep_id}/cancel")
def cancel_sweep(server: ThisServer, sweep_id: Text) -> SweepInfo:
    """Ends the sweep and its running trials. The results so far stay."""
    transitions.cancel(server.store, sweep_id)
    return sweeps.read(server.store, sweep_id)


@steering.post("/{sweep_id}/pause")
def pause_sweep(server: ThisServer, sweep_id: Text) -> SweepInfo:
    """Hands out no more trials until it is resumed."""
    transitions.set_paused(server.store, sweep_id, True)
    return sweeps.read(server.store, sweep_id)


@steering.post("/{sweep_id}/resume")
def resume_sweep(server: ThisServer, sweep_id: Text) -> SweepInfo:
    transitions.set_paused(server.store, sweep_id, False)
    return sweeps.read(server.store, sweep_id)


@reading.get("")
def list_sweeps(
    server: ThisServer,
    has_token: HasToken,
    name: Text | None = None,
    source: Text | None = None,
    after: After = None,
    limit: Limit = 50,
) -> Page[SweepInfo]:
    """Newest first."""
    page = sweeps.newest(server.store, after, limit, name, source)
    return page if has_token else Page(items=[_without_secrets(sweep) for sweep in page.items], next=page.next)


@reading.get("/{sweep_id}")
def read_sweep(server: ThisServer, has_token: HasToken, sweep_id: Text) -> SweepInfo:
    sweep = sweeps.read(server.store, sweep_id)
    return sweep if has_token else _without_secrets(sweep)


@reading.get("/{sweep_id}/trials")
def list_trials(
    server: ThisServer,
    sweep_id: Text,
    state: Annotated[list[TrialState] | None, Query()] = None,
    after: After = None,
    limit: Limit = 200,
) -> Page[TrialInfo]:
    """In order of their numbers; `after` is a trial's number."""
    return sweeps.trials(server.store, sweep_id, state, after, limit)


@reading.get("/{sweep_id}/trials/{number}")
def read_trial(server: ThisServer, sweep_id: Text, number: Count) -> TrialInfo:
    return sweeps.trial(server.store, sweep_id, number)


@reading.get("/{sweep_id}/trials/{number}/curve")
def read_curve(
    server: ThisServer,
    sweep_id: Text,
    number: Count,
    name: Text,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Page[tuple[int, float]]:
    """Every `[step, value]` of one metric, in the order reported."""
    return sweeps.curve(server.store, sweep_id, number, name, after, limit)


@reading.get("/{sweep_id}/trials/{number}/layers")
def read_layers(
    server: ThisServer, sweep_id: Text, number: Count, after: After = None, limit: Limit = 50
) -> Page[LayerSample]:
    """Each layer's gradient norm and update-to-weight ratio, at some of the updates of `trial.fit`."""
    return sweeps.layers(server.store, sweep_id, number, after, limit)


@reading.get("/{sweep_id}/trials/{number}/log")
def read_log(server: ThisServer, sweep_id: Text, number: Count, after: After = None, limit: Limit = 200) -> Page[str]:
    """Pieces of text which, joined, are what the trial printed."""
    return sweeps.log(server.store, sweep_id, number, after, limit)


@reading.get("/{sweep_id}/curves")
def draw_curves(
    server: ThisServer, sweep_id: Text, name: Text, trial: Annotated[list[Count], Query(max_length=100)]
) -> list[Curve]:
    """One metric of up to 100 trials, against progress, thinned to about 400 points each."""
    return sweeps.drawn_curves(server.store, sweep_id, name, trial)


def _without_secrets(sweep: SweepInfo) -> SweepInfo:
    spec = sweep.spec.model_copy(update={"env": dict.fromkeys(sweep.spec.env, "(hidden)")})
    return sweep.model_copy(update={"spec": spec})
