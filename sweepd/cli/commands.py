"""The commands that write a sweep file, start a sweep and read its results. Their docstrings are their help."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sweepd.cli import options
from sweepd.cli.options import Connect, Home, Json, OptionalSweepName, SweepFile, print_json, say, with_client
from sweepd.errors import InputError, SweepdError
from sweepd.parts import load_part, require_posix
from sweepd.settings import Settings
from sweepd.text import counted, printable, shortened

if TYPE_CHECKING:
    from sweepd.client import Sweep
    from sweepd.client.results import TrialResult

USUAL_SCRIPTS = ("train.py", "main.py")

RealWandb = Annotated[bool, Option("--real-wandb", help="Log to W&B itself, in place of sweepd's stand-in for it.")]
Tags = Annotated[list[str] | None, Option(help="List only those with this tag. It may be given several times.")]
Search = Annotated[
    str | None,
    Option(metavar="WORDS", help="List only those with these words in their name, description, tags or notes."),
]


def init(
    script: Annotated[
        Path | None, Argument(metavar="[SCRIPT]", help="The training script. By default, train.py or main.py.")
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The file to write, which must not exist yet.")
    ] = Path("sweep.yaml"),
) -> None:
    """Draft a commented sweep file from a training script's source and flags. The script is run only with --help."""
    from sweepd.scripts.draft import draft
    from sweepd.scripts.flags import read_script

    found = script or next(filter(Path.is_file, map(Path, USUAL_SCRIPTS)), None)
    source = read_script(found) if found else None
    if found and source is None:
        problem = "cannot be read as Python" if found.exists() else "is not there"
        raise InputError(f"{found} {problem}; name your training script, as in `sweepd init train.py`.")
    text = draft(found or Path(USUAL_SCRIPTS[0]), output.parent)
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text.replace("run sweep.yaml", f"run {printable(output.name)}"))
    except OSError as error:
        raise InputError(f"Cannot make {output} ({error.strerror}); name a new file with --output.") from None
    say(f"Wrote {output}. Look it over, and then: sweepd run {output} --try")


def run(
    file: SweepFile,
    workers: Annotated[
        int | None,
        Option(min=1, max=256, help="How many trials run at once. By default, one on each GPU, or one on the CPU."),
    ] = None,
    gpu: Annotated[
        str | None,
        Option(help="The GPUs to use, such as 0,1 or all. By default, the idle ones, or the CPU if there are none."),
    ] = None,
    cpu: options.Cpu = False,
    slots: options.Slots = "1",
    share: options.Share = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue this file's sweep and apply the file's changes, or else start one.")
    ] = False,
    only_try: Annotated[
        bool,
        Option("--try", help="Run the start of one trial, show its hyperparameters and metrics, and store nothing."),
    ] = False,
    real_wandb: RealWandb = False,
    as_json: Json = False,
    port: Annotated[int, Option(min=0, max=65535, help="The web page's port. With 0, any free port is used.")] = 0,
    db: options.Db = None,
    token: options.Token = None,
    home: Home = None,
) -> None:
    """Run a whole sweep on this machine, with its own server and workers.

    Ctrl-C saves the running trials and pauses the sweep. It exits with 1 if no trial completed or the sweep paused.
    """
    require_posix("run")
    from sweepd.cli import views
    from sweepd.cli.run import LocalWorkers, run_sweep
    from sweepd.spec.load import load_sweep

    settings = Settings.load(db=db, token=token, home=home)
    loaded = load_sweep(file, home=settings.home, real_wandb=real_wandb)
    if only_try and (resume or as_json):
        raise InputError("--try stores nothing and prints for people, so it takes neither --resume nor --json.")
    if only_try:
        views.console(stderr=True).print(views.reading(loaded))
        raise typer.Exit(load_part("try_sweep")(loaded, gpu, cpu))
    wanted = LocalWorkers(workers, gpu, cpu, slots, share)
    raise typer.Exit(run_sweep(file, loaded, settings, wanted, port=port, resume=resume, as_json=as_json))


def check(file: SweepFile, as_json: Json = False, home: Home = None) -> None:
    """Validate a sweep file and show how it was read, without running anything."""
    from sweepd.cli import views
    from sweepd.spec.load import load_sweep

    loaded = load_sweep(file, home=Settings.load(home=home).home)
    if as_json:
        print_json({"sweep": loaded.spec.stored(), "grid_size": loaded.spec.grid_size, "warnings": loaded.warnings})
    else:
        views.console().print(views.reading(loaded))


def convert(file: SweepFile, home: Home = None) -> None:
    """Print a W&B sweep file in sweepd's own format. Save it beside the original, since its paths are relative."""
    from sweepd.spec.document import read_document
    from sweepd.spec.load import in_our_format, load_sweep
    from sweepd.spec.yaml_format import as_yaml

    for warning in load_sweep(file, home=Settings.load(home=home).home).warnings:
        say(f"Warning: {warning}")
    print(as_yaml(in_our_format(read_document(file.expanduser())).content, flow=True), end="")


def schema() -> None:
    """Print the sweep file's JSON Schema, for completion in an editor."""
    from sweepd.spec.description import json_schema

    print_json(json_schema())


def submit(
    file: SweepFile,
    real_wandb: RealWandb = False,
    server: options.Server = None,
    token: options.Token = None,
    home: Home = None,
) -> None:
    """Send a sweep and its code to a running server, and print the sweep's id."""
    from sweepd.spec.load import load_sweep

    loaded = load_sweep(file, home=Settings.load(home=home).home, real_wandb=real_wandb)
    for warning in loaded.warnings:
        say(f"Warning: {warning}")
    print(options.open_client(server, token, None, home)._submit(loaded).id)


@with_client
def status(
    connect: Connect,
    sweep: Annotated[
        str | None, Argument(metavar="[SWEEP]", help="A sweep's id or name. By default, all sweeps are listed.")
    ] = None,
    tag: Tags = None,
    search: Search = None,
    as_json: Json = False,
) -> None:
    """List the sweeps, or show one sweep's progress, best trial and deaths."""
    from sweepd.cli import views

    client = connect()
    if sweep is None:
        views.print_list(
            [each._info for each in client.sweeps(tags=tag or (), search=search)], views.sweep_table, as_json
        )
    elif as_json:
        print_json(views.plain(client.sweep(sweep)._info))
    else:
        found = client.sweep(sweep)
        views.console().print(views.summary(found._info, found.trials(), client._settings))


@with_client
def watch(
    connect: Connect,
    sweep: OptionalSweepName = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON whenever a trial starts or ends.")] = False,
) -> None:
    """Follow a sweep until it ends or is paused, and exit as `sweepd run` would. Ctrl-C leaves the sweep running."""
    from sweepd.cli.progress import watch_sweep

    raise typer.Exit(watch_sweep(connect().sweep(sweep), as_json=as_json))


@with_client
def trials(
    connect: Connect,
    sweep: OptionalSweepName = None,
    state: Annotated[str | None, Option(help="List only the trials in this state, such as pruned or nan.")] = None,
    tag: Tags = None,
    search: Search = None,
    as_json: Json = False,
) -> None:
    """List a sweep's trials with their hyperparameters, and the full reason why each ended. A * marks the best."""
    from sweepd.cli import views

    wanted = options.checked_state(state)
    found = connect().sweep(sweep)
    views.print_list(
        found.trials(wanted, tags=tag or (), search=search),
        lambda results: views.TrialListing(found._info, results),
        as_json,
    )


@with_client
def best(
    connect: Connect,
    sweep: OptionalSweepName = None,
    folder: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="Where --download writes. By default, ID-trial-NUMBER.")
    ] = None,
    download: Annotated[
        bool, Option("--download", help="Also fetch the trial's weights and the files in its trial.dir.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the best completed trial's hyperparameters as YAML. It exits with 1, and says why, if there is none.

    With several objectives it prints the Pareto front, and for a population the winner's schedule too.
    """
    from sweepd import standings
    from sweepd.cli import views

    if folder and not download:
        raise InputError("A folder is only for --download; add that, or leave it out.")
    client = connect()
    try:
        found = client.sweep(sweep)
    except InputError as error:
        hint = " To download to a folder, name the sweep before it." if download and sweep and not folder else ""
        raise InputError(f"{error}{hint}") from None
    if found._info.spec.metric.others:
        if not (front := found.pareto()):
            raise SweepdError(f"Sweep {found.id} has no Pareto front. {found._info.reason}")
        views.print_list(front, lambda results: views.front(found._info, results), as_json)
        if download:
            raise InputError(
                f"Choose one of the front to download, as in `sweepd download {found.id} {front[0].number}`."
            )
        return
    result = found.best()
    if download:
        _download(result, folder)
    stored = result._stored()
    weights = views.weights_origin(found._info, result, stored) if download or stored.weights else None
    if as_json:
        print_json(views.plain(result))
        if download:
            say(weights or "")
    else:
        folder = client._settings.trial_folder(found.id, result.number)
        views.console().print(views.best(found._info, result, folder, weights))
        if result.parent is not None:
            table = standings.schedule_table(found._info.spec, result.schedule())
            views.console().print(*(views.line(f"# {row}") for row in table.splitlines()), sep="\n")


@with_client
def download(
    connect: Connect,
    sweep: options.SweepName,
    trial: Annotated[int, Argument(min=0, metavar="TRIAL", help="The trial's number.")],
    folder: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="Where to write. By default, ID-trial-NUMBER.")
    ] = None,
) -> None:
    """Fetch any trial's files, images and tables, and its weights if they were kept."""
    _download(connect().sweep(sweep).trial(trial), folder)


def _download(result: "TrialResult", folder: Path | None) -> None:
    folder = folder or Path(f"{result._sweep.id}-trial-{result.number}")
    fetched = [str(path.relative_to(folder.expanduser())) for path in result.download(folder)]
    say(f"Downloaded to {folder}: {shortened(', '.join(fetched), 300)}" if fetched else "Nothing was stored.")


@with_client
def report(
    connect: Connect,
    sweep: OptionalSweepName = None,
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="Where --html writes. By default, sweep-ID.html.")
    ] = None,
    html: Annotated[bool, Option("--html", help="Write one self-contained web page, with the plots.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, for a wiki or a pull request.")] = False,
    as_json: Json = False,
) -> None:
    """Explain a sweep's results: the best hyperparameters, which ones mattered, why trials died, what to try next."""
    if html + markdown + as_json > 1:
        raise InputError("Give only one of --html, --markdown and --json.")
    if file and not html:
        raise InputError("A file is only for --html; add that, or redirect the output.")
    if html:
        if sweep and not file and sweep.endswith(".html"):
            file, sweep = Path(sweep), None
        print(printable(str(_write_html(connect().sweep(sweep), file))))
        return
    found = connect().sweep(sweep).report()
    print(found.model_dump_json(indent=2) if as_json else (found.markdown() if markdown else found.text()).rstrip())


def _write_html(sweep: "Sweep", file: Path | None) -> Path:
    """An earlier report is overwritten, but any other file is left alone."""
    from sweepd.protocol.report import HTML_MARK

    path = (file or Path(f"sweep-{sweep.id}.html")).expanduser()
    page = sweep._connection.request("GET", f"{sweep._path}/report", format="html")
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as existing:
                if HTML_MARK.encode() not in existing.read(200):
                    raise InputError(f"{path} is there already, and is not a report; name another file.")
        path.write_bytes(page)
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}); name another file.") from None
    return path


@with_client
def compare(
    connect: Connect,
    sweeps: Annotated[list[str], Argument(metavar="SWEEP...", help="The ids or names of two or more sweeps.")],
    as_json: Json = False,
) -> None:
    """Set sweeps side by side: their results, their best hyperparameters, and what differs in their sweep files."""
    comparison = connect().compare(*sweeps)
    if as_json:
        print_json(vars(comparison))
    else:
        print(comparison)


@with_client
def export(
    connect: Connect,
    sweep: OptionalSweepName = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A new file to write. By default, standard output.")
    ] = None,
    kind: Annotated[
        str | None,
        Option(
            "--format", help="One of csv, json, optuna, tensorboard and mlflow. By default, the suffix decides, or csv."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a sweep's trials as CSV, as JSON, or for optuna-dashboard, TensorBoard or MLflow."""
    from sweepd.client import exports

    kind = exports.choose_format("json" if as_json else kind, output)
    found = connect().sweep(sweep)
    if output is None:
        print(exports.as_text(found._info, found.trials(), kind), end="")
        return
    found.export(output, format=kind)
    hint = f" To open it: {exports.VIEWERS[kind].format(shlex.quote(str(output)))}" if kind in exports.VIEWERS else ""
    say(f"Wrote {output}.{hint}")


@with_client
def import_(
    connect: Connect,
    storage: Annotated[str, Argument(help="Optuna's storage: a database's URL, an SQLite file or a journal file.")],
    study: Annotated[str | None, Argument(help="The study's name, if the storage has several.")] = None,
) -> None:
    """Store an Optuna study as a finished sweep, to look at or to name as a `warm_start`. Prints the sweep's id."""
    sweep = connect().import_study(storage, study)
    say(f"Imported {counted(sweep._info.ended_trials, 'trial')}. `sweepd report {sweep.id}` explains them.")
    print(sweep.id)


@with_client
def logs(
    connect: Connect,
    sweep: options.SweepName,
    trial: Annotated[int, Argument(min=0, metavar="TRIAL", help="The trial's number.")],
    as_json: Json = False,
) -> None:
    """Print a trial's output, with its traceback if it raised an exception, and then why it ended."""
    result = connect().sweep(sweep).trial(trial)
    log = result.log()
    if as_json:
        print_json({"number": result.number, "state": result.state, "reason": result.reason, "log": log})
        return
    print(log, end="" if log.endswith("\n") or not log else "\n", flush=True)
    ending = f" {result.reason}" if result.reason else ""
    say(f"[{'' if log else 'no output; '}trial {trial}, {result.state}]{ending}")


@with_client
def events(
    connect: Connect,
    sweep: OptionalSweepName = None,
    trial: Annotated[int | None, Argument(min=0, metavar="[TRIAL]", help="Show only this trial's events.")] = None,
    as_json: Json = False,
) -> None:
    """Show the history of a sweep or a trial: each start, pause, requeue and end."""
    from sweepd.cli import views

    found = connect().sweep(sweep)
    views.print_list(found.events() if trial is None else found.trial(trial).events(), views.event_table, as_json)


@with_client
def workers(connect: Connect, as_json: Json = False) -> None:
    """List the workers of the last day, with each one's device, and its trials or why it is set aside."""
    from sweepd.cli import views

    views.print_list(connect().workers(), views.worker_table, as_json)


ALL = (
    init,
    run,
    check,
    convert,
    schema,
    submit,
    status,
    watch,
    trials,
    best,
    download,
    report,
    compare,
    export,
    import_,
    logs,
    events,
    workers,
)
