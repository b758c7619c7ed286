"""The commands `worker`, `slurm`, `rerun` and `doctor`. Heavy imports are lazy, since `sweepd --help` loads this."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sweepd import lifecycle
from sweepd.cli.options import (
    Attached,
    Cpu,
    Db,
    Home,
    Json,
    Server,
    Share,
    Slots,
    SweepName,
    Token,
    open_client,
    print_json,
    require_one_kind,
)
from sweepd.errors import InputError
from sweepd.parts import require_posix
from sweepd.settings import Settings
from sweepd.text import printable

Gpu = Annotated[
    str | None, typer.Option(help="The GPU's index or UUID. By default the first, or the CPU if there is none.")
]
Grace = Annotated[
    float, typer.Option(min=0, max=3600, metavar="SECONDS", help="How long a trial has to save when the worker stops.")
]
OnlySweep = Annotated[str | None, typer.Option(metavar="ID", help="Serve only this sweep.")]


def worker(
    gpu: Annotated[
        str | None,
        typer.Option(help="Indices or UUIDs, such as 0,1; or all. By default the first that is free, or else the CPU."),
    ] = None,
    cpu: Cpu = False,
    slots: Slots = "1",
    share: Share = False,
    sweep: OnlySweep = None,
    exit_when_idle: Annotated[
        bool, typer.Option("--exit-when-idle", help="Exit when no sweep that it could serve has work left.")
    ] = False,
    grace: Grace = 25,
    server: Server = None,
    token: Token = None,
    home: Home = None,
    attached: Attached = False,
    most: Annotated[int | None, typer.Option(min=1, hidden=True)] = None,  # for `sweepd run --workers`
    in_slurm: Annotated[bool, typer.Option("--slurm", hidden=True)] = False,
) -> None:
    """Pull trials from the server and run them."""
    require_posix("worker")
    require_one_kind(gpu, cpu)
    from sweepd.lifecycle import Shutdown
    from sweepd_workers.worker import WorkerOptions, run_worker

    settings, shutdown = Settings.load(server=server, token=token, home=home), Shutdown()
    options = WorkerOptions(
        gpu, cpu, share, "auto" if slots == "auto" else int(slots), most, sweep, exit_when_idle, grace, attached
    )
    if in_slurm:
        from sweepd_workers.slurm import run_job

        run_job(settings, options, shutdown)
    else:
        shutdown.listen_for_signals()
        run_worker(settings, options, shutdown)


def slurm(
    sbatch_options: Annotated[
        list[str] | None, typer.Argument(metavar="[-- SBATCH OPTIONS]", help="Such as: -- --account=lab --mem=32G")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=100_000, help="The jobs in the array.")] = 1,
    partition: Annotated[str | None, typer.Option(help="By default, the cluster's own.")] = None,
    gpus: Annotated[
        str | None,
        typer.Option(help="For each job, such as 2 or a100:2. By default what --sweep needs, or one if there are any."),
    ] = None,
    time: Annotated[str | None, typer.Option(help="Each job's limit, as Slurm writes it: 4:00:00.")] = None,
    slots: Slots = "1",
    sweep: OnlySweep = None,
    grace: Grace = 25,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the sbatch command, and submit nothing.")] = False,
    server: Server = None,
    token: Token = None,
    home: Home = None,
) -> None:
    """Submit workers as a Slurm job array, and print its id. They are requeued until the work is done."""
    from sweepd_workers.slurm import JobArray, submit

    if sbatch_options and not sbatch_options[0].startswith("-"):
        raise InputError(f"`{sbatch_options[0]}` is no option of sbatch. Submit the sweep, and name it with --sweep.")
    array = JobArray(workers, partition, gpus, time, slots, round(grace), sbatch_options or [])
    print(submit(Settings.load(server=server, token=token, home=home), sweep, array, dry_run=dry_run))


def rerun(
    sweep: SweepName,
    trial: Annotated[int, typer.Argument(min=0, metavar="TRIAL", help="The trial's number.")],
    code: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Run the code in this folder, in place of the stored code.")
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger where it dies.")] = False,
    gpu: Gpu = None,
    cpu: Cpu = False,
    server: Server = None,
    token: Token = None,
    db: Db = None,
    home: Home = None,
) -> None:
    """Repeat one trial alone, in the foreground, where `breakpoint()` works. The sweep is not changed."""
    require_posix("rerun")
    require_one_kind(gpu, cpu)
    from sweepd_workers.local import LocalOptions, rerun_trial

    raise typer.Exit(rerun_trial(open_client(server, token, db, home), sweep, trial, LocalOptions(gpu, cpu, code, pdb)))


def doctor(
    prove: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Also prove a GPU with real trials, in a few minutes, and write the results here as JSON.",
        ),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="The index or UUID of the GPU to prove. By default the first that is free.")
    ] = None,
    as_json: Json = False,
    server: Server = None,
    token: Token = None,
    home: Home = None,
) -> None:
    """Check torch, CUDA, the server, the token and the disk. Exits with 1 on a problem, or 3 with no GPU to prove."""
    from sweepd_workers.doctor import examine

    lines = []

    def show(check: str, verdict: str, detail: str) -> None:
        lines.append({"check": check, "verdict": verdict, "detail": detail})
        if not as_json:
            print(printable(f"{verdict:8}{check:8}{detail}"), flush=True)

    settings = Settings.load(server=server, token=token, home=home)
    if prove:
        require_posix("doctor --prove")
        from sweepd_workers.proof import runner

        lifecycle.end()
        proof = runner.prove(prove.expanduser(), gpu, settings, show)
        print(printable(runner.summary(proof, prove)), file=sys.stderr)
        status = runner.EXIT_STATUSES[proof.verdict]
    elif gpu:
        raise InputError("--gpu chooses the GPU to prove; add --prove FILE, or leave it out to check them all.")
    else:
        for finding in examine(settings):
            show(*finding)
        status = any(line["verdict"] == "problem" for line in lines)
    if as_json:
        print_json(lines)
    raise typer.Exit(status)
