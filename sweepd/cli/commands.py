"""Each command's arguments, and what it prints."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sweepd.cli.options import Cpu, Db, Home, Json, OptionalSweepName, Server, SweepFile, SweepName, Token
from sweepd.errors import InputError
from sweepd.parts import require_posix
from sweepd.settings import Settings
from sweepd.text import did_you_mean, listed, printable

if TYPE_CHECKING:
    from sweepd.client import Client


def run(
    file: SweepFile,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="How many trials at once. By default one, or one for each --gpu."),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="The GPUs, such as 0,1. By default the first, or the CPU if there is none."),
    ] = None,
    cpu: Cpu = False,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on this file's newest unfinished sweep.")] = False,
    as_json: Json = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The page's port; 0 takes any free one.")] = 0,
    db: Db = None,
    token: Token = None,
    home: Home = None,
) -> None:
    """Run a sweep on this machine: server, workers, progress and the result."""
    require_posix("run")
    from sweepd.cli.run import Crew, run_sweep

    settings = Settings.load(db=db, token=token, home=home)
    raise typer.Exit(run_sweep(file, settings, Crew(workers, gpu, cpu), port=port, resume=resume, as_json=as_json))


def check(file: SweepFile, as_json: Json = False, home: Home = None) -> None:
    """Validate a sweep file and show how it was read, without running anything."""
    from sweepd.cli import views
    from sweepd.spec.load import load_sweep

    loaded = load_sweep(file, home=Settings.load(home=home).home)
    if as_json:
        _print_json({"sweep": loaded.spec.stored(), "grid_size": loaded.spec.grid_size, "warnings": loaded.warnings})
    else:
        views.console().print(views.reading(loaded))


def submit(file: SweepFile, server: Server = None, token: Token = None, home: Home = None) -> None:
    """Send a sweep and its code to the server, and print its id."""
    from sweepd.spec.load import load_sweep

    loaded = load_sweep(file, home=Settings.load(home=home).home)
    for warning in loaded.warnings:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    print(_client(server, token, None, home)._submit(loaded).id)


def status(
    sweep: Annotated[str | None, typer.Argument(metavar="[SWEEP]", help="A sweep's id or name.")] = None,
    as_json: Json = False,
    server: Server = None,
    token: Token = None,
    db: Db = None,
    home: Home = None,
) -> None:
    """List the sweeps, or show how one stands."""
    from sweepd.cli import views

    client = _client(server, token, db, home)
    if sweep is None:
        infos = [each._info for each in client.sweeps()]
        if as_json:
            _print_json([views.plain(info) for info in infos])
        else:
            views.console().print(views.sweep_table(infos))
    elif as_json:
        _print_json(views.plain(client.sweep(sweep)._info))
    else:
        found = client.sweep(sweep)
        views.console().print(views.summary(found._info, found.trials(), client._settings))


def trials(
    sweep: OptionalSweepName = None,
    state: Annotated[str | None, typer.Option(help="Only the trials in this state, such as nan.")] = None,
    as_json: Json = False,
    server: Server = None,
    token: Token = None,
    db: Db = None,
    home: Home = None,
) -> None:
    """List a sweep's trials, with their states and reasons."""
    from sweepd.cli import views
    from sweepd.cli.trial_table import TrialTable
    from sweepd.protocol import TRIAL_STATES

    if state is not None and state not in TRIAL_STATES:
        raise InputError(f"--state must be {listed(TRIAL_STATES, 'or')}{did_you_mean(state, TRIAL_STATES)}")
    found = _client(server, token, db, home).sweep(sweep)
    results = found.trials(state)
    if as_json:
        _print_json([views.plain(result) for result in results])
    else:
        views.console().print(TrialTable(found._info, results))


def best(
    sweep: OptionalSweepName = None,
    download: Annotated[bool, typer.Option("--download", hidden=True)] = False,
    as_json: Json = False,
    server: Server = None,
    token: Token = None,
    db: Db = None,
    home: Home = None,
) -> None:
    """Show the best completed trial and its settings. Exits with 1 if there is none."""
    from sweepd.cli import views

    if download:
        raise InputError("--download is not supported by this version; `trial.dir` stays in the worker's SWEEPD_HOME.")
    client = _client(server, token, db, home)
    found = client.sweep(sweep)
    result = found.best()
    if as_json:
        _print_json(views.plain(result))
    else:
        views.console().print(views.best(found._info, result, client._settings.trial_folder(found.id, result.number)))


def logs(
    sweep: SweepName,
    trial: Annotated[int, typer.Argument(min=0, metavar="TRIAL", help="The trial's number.")],
    as_json: Json = False,
    server: Server = None,
    token: Token = None,
    db: Db = None,
    home: Home = None,
) -> None:
    """Print what a trial printed, with its traceback if it raised."""
    result = _client(server, token, db, home).sweep(sweep).trial(trial)
    log = result.log()
    if as_json:
        _print_json({"number": result.number, "state": result.state, "reason": result.reason, "log": log})
        return
    print(log, end="" if log.endswith("\n") or not log else "\n", flush=True)
    ending = f" {result.reason}" if result.reason else ""
    print(
        printable(f"[{'' if log else 'no output; '}trial {trial}, {result.state}]{ending}"),
        file=sys.stderr,
    )


def cancel(sweep: SweepName, server: Server = None, token: Token = None, db: Db = None, home: Home = None) -> None:
    """End a sweep and its running trials. The results so far stay."""
    found = _client(server, token, db, home).sweep(sweep)
    found.cancel()
    print(f"Sweep {found.id} is cancelled.", file=sys.stderr)


def _client(server: str | None, token: str | None, db: str | None, home: Path | None) -> "Client":
    from sweepd.client import Client

    return Client(server, token=token, db=db, home=home)


def _print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
