"""All that it takes to run a trial."""

from sweepd.protocol import Assignment, Checkpoint, Rules
from sweepd.spec import Bands
from sweepd_api import search
from sweepd_api.store import Store, SweepRow, TrialRow


def _from_its_start(sweep: SweepRow, trial: TrialRow) -> Assignment:
    spec = sweep.spec
    return Assignment(
        token="",
        lease_seconds=0,
        sweep=sweep.id,
        number=trial.number,
        params=spec.space.nested(trial.params),
        seed=spec.seed if trial.seed is None else trial.seed,
        run=spec.run,
        command=spec.command,
        cwd=spec.cwd,
        hook=spec.hook,
        wandb=spec.wandb,
        preload=spec.preload,
        code=spec.code,
        data=spec.data,
        env=spec.env,
        checkpoints=spec.checkpoints,
        resources=spec.resources,
        stall_timeout=spec.stall_timeout,
        rules=Rules(
            metric=spec.metric,
            rungs=search.rungs_of(spec),
            bands=spec.pruner.bands if isinstance(spec.pruner, Bands) else [],
            length=sweep.bare_length,
            stops_divergence=spec.pruner != "none",
        ),
    )


def for_holder(sweep: SweepRow, trial: TrialRow, token: str, lease: float, checkpoint: Checkpoint | None) -> Assignment:
    held = {"token": token, "lease_seconds": lease, "attempt": trial.attempts, "checkpoint": checkpoint}
    return _from_its_start(sweep, trial).model_copy(update={**held, "runs_alone": trial.runs_alone})


def to_repeat(store: Store, sweep_id: str, number: int) -> Assignment:
    """It holds nothing, and serves to run the trial alone."""
    with store.read() as tx:
        sweep = tx.sweeps.get(sweep_id)
        return _from_its_start(sweep, tx.trials.numbered(sweep, number))
