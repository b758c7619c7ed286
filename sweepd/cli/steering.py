"""The commands that change a sweep, or who may use the server. Their docstrings are their help."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args
from urllib.parse import quote

import typer
from typer import Argument, Option

from sweepd.cli.options import Connect, Json, SweepName, checked_state, say, with_client
from sweepd.errors import InputError
from sweepd.filesystem import size_of
from sweepd.text import brief, counted, did_you_mean, listed, printable

if TYPE_CHECKING:
    from sweepd.client.results import TrialResult

TrialNumber = Annotated[int, Argument(min=0, metavar="TRIAL", help="The trial's number.")]
TokenName = Annotated[str, Argument(metavar="NAME", help="The token's name, such as ana or gpu-box-1.")]

tokens = typer.Typer(name="token", help="Make, list and revoke named access tokens.", no_args_is_help=True)


@with_client
def pause(connect: Connect, sweep: SweepName) -> None:
    """Pause a sweep, so that no new trial starts. The running trials go on."""
    found = connect().sweep(sweep)
    found.pause()
    say(f"Sweep {found.id} is paused. To carry on: sweepd resume {found.id}")


@with_client
def resume(
    connect: Connect,
    sweep: SweepName,
    code: Annotated[
        Path | None, Option(metavar="PATH", help="Send corrected code, from this sweep file or folder.")
    ] = None,
) -> None:
    """Continue a paused sweep, and let the workers that were set aside take its trials again."""
    client = connect()
    found = client.sweep(sweep)
    had_failed = found._info.paused_itself and not found._info.search_error
    found.resume(code=code)
    reminder = " Its code is unchanged; --code sends corrected code." if had_failed and not code else ""
    how = " with the new code" if code else ""
    say(f"Sweep {found.id} is running{how}.{reminder}{_if_unserved(client._connection.url)}")


@with_client
def cancel(connect: Connect, sweep: SweepName) -> None:
    """End a sweep and its running trials for good. The results so far are kept."""
    found = connect().sweep(sweep)
    found.cancel()
    say(f"Sweep {found.id} is cancelled.")


@with_client
def edit(
    connect: Connect,
    sweep: SweepName,
    changes: Annotated[
        list[str],
        Argument(
            metavar="KEY=VALUE...",
            help="The changes, such as lr.max=10 or 'batch_size=[32, 64]'. A + adds, as in budget.trials=+20.",
        ),
    ],
) -> None:
    """Change a sweep's hyperparameters, constraints, search, budget, concurrency, fuse, priority or confirm.

    Its trials are kept, and a finished sweep runs again if there is more to do.
    """
    from sweepd.cli import views
    from sweepd.spec.editing import read_assignments

    client = connect()
    found = client.sweep(sweep)
    found.edit(**read_assignments(changes, found._info.spec))
    views.console(stderr=True).print(views.search_space(found._info.spec))
    spent = f" {found._info.reason or _how_to_go_on(found.id, found._info.spec.budget.model_dump(exclude_none=True))}"
    outlook = {"finished": spent, "running": _if_unserved(client._connection.url)}.get(found._info.state, "")
    say(f"Sweep {found.id} is edited, and {found._info.state}.{outlook}")


@with_client
def retry(
    connect: Connect,
    sweep: SweepName,
    trials: Annotated[list[int] | None, Argument(min=0, metavar="[TRIAL]...", help="The trials' numbers.")] = None,
    state: Annotated[
        str | None, Option(help="Retry every trial in this state, such as lost, that has not been retried.")
    ] = None,
) -> None:
    """Run ended trials again as new trials, in full and beyond the budget, and print the new numbers."""
    if bool(trials) == bool(state):
        raise InputError("Name the trials to retry, or give --state, as in `sweepd retry SWEEP --state failed`.")
    client = connect()
    found = client.sweep(sweep)
    if not trials:
        retried = {each.retry_of for each in found.trials()}
        trials = [each.number for each in found.trials(checked_state(state)) if each.number not in retried]
    for number in trials:
        print(found.retry(number).number, flush=True)
    say(f"Queued {counted(len(trials), 'trial')}.{_if_unserved(client._connection.url) if trials else ''}")


@with_client
def add(
    connect: Connect,
    sweep: SweepName,
    values: Annotated[list[str], Argument(metavar="NAME=VALUE...", help="Its hyperparameters, such as lr=0.003.")],
) -> None:
    """Queue a configuration beyond the budget, even outside the ranges, and print its trial's number.

    A hyperparameter that is left out is the best trial's. A finished sweep runs again.
    """
    from sweepd.spec.editing import read_configuration

    _announce(connect().sweep(sweep).add(read_configuration(values)))


@with_client
def fork(
    connect: Connect,
    sweep: SweepName,
    trial: TrialNumber,
    values: Annotated[
        list[str] | None, Argument(metavar="[NAME=VALUE]...", help="What to change, such as epochs=10 lr=0.5.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Train from scratch, which needs no checkpoint.")] = False,
) -> None:
    """Queue a trial that goes on from another's last checkpoint, beyond the budget, and print its number.

    A length such as `epochs` counts from the parent's start. A finished sweep runs again.
    """
    from sweepd.spec.editing import read_configuration

    _announce(connect().sweep(sweep).fork(trial, read_configuration(values or ()), fresh=fresh))


@with_client
def replay(
    connect: Connect,
    sweep: SweepName,
    trial: TrialNumber,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Another seed than the sweep's.")] = None,
) -> None:
    """Train a population member's schedule from scratch, and print its first trial's number. Later stages are forks."""
    _announce(connect().sweep(sweep).replay(trial, seed=seed))


def _announce(trial: "TrialResult") -> None:
    print(trial.number)
    origin = "" if trial.parent is None else f" from step {trial.parent_step:,} of trial {trial.parent}"
    params = listed(f"{name}={brief(value)}" for name, value in trial.params.items())
    say(f"Queued trial {trial.number}{origin}, with {params}.{_if_unserved(trial._sweep._connection.url)}")


@with_client
def annotate(
    connect: Connect,
    sweep: SweepName,
    trial: Annotated[
        int | None, Argument(min=0, metavar="[TRIAL]", help="A trial's number. By default, the sweep itself.")
    ] = None,
    description: Annotated[str | None, Option(metavar="TEXT", help="Replace the description.")] = None,
    notes: Annotated[str | None, Option(metavar="TEXT", help="Replace the notes.")] = None,
    tag: Annotated[list[str] | None, Option(help="Add a tag. It may be given several times.")] = None,
    untag: Annotated[list[str] | None, Option(metavar="TAG", help="Remove a tag.")] = None,
) -> None:
    """Give a sweep or a trial a description, tags or notes, by which `status` and `trials` can find it."""
    if description is notes is None and not (tag or untag):
        raise InputError("Give --description, --notes, --tag or --untag.")
    found = connect().sweep(sweep)
    result = None if trial is None else found.trial(trial)
    before = result.metadata.tags if result else found._info.spec.tags
    tags = [each for each in (*before, *(tag or ())) if each not in (untag or ())] if tag or untag else None
    (result or found).annotate(description=description, tags=tags, notes=notes)
    say(f"{f'Trial {trial}' if result else f'Sweep {found.id}'} is annotated.")


@with_client
def clean(
    connect: Connect,
    sweep: Annotated[
        str | None, Argument(metavar="[SWEEP]", help="A sweep's id or name. By default, all sweeps.")
    ] = None,
    keep: Annotated[int, Option(min=0, help="How many of each sweep's best trials keep everything.")] = 3,
    yes: Annotated[bool, Option("--yes", "-y", help="Remove the files without asking.")] = False,
) -> None:
    """Show what trials have stored, and offer to remove the files of the ended trials outside the best.

    Their values, curves and logs stay. Away from a terminal, nothing is removed without --yes.
    """
    from sweepd.cli import views

    client = connect()
    sweeps = [client.sweep(sweep)] if sweep else client.sweeps()
    found = [(each, each.storage(keep)) for each in sweeps]
    local = {each.id: sum(size_of(client._settings.trial_folder(each.id, n)) for n in it.trials) for each, it in found}
    views.console().print(views.storage_table([(each._info, it, local[each.id]) for each, it in found]))
    if not (wanted := [each for each, it in found if it.removable or local[each.id]]):
        say("There is nothing to remove.")
    elif yes or (sys.stdin and sys.stdin.isatty() and typer.confirm("Remove these files for good?", err=True)):
        for each in wanted:
            each.clean(keep)
        say(f"Cleaned {counted(len(wanted), 'sweep')}.")
    else:
        say("Nothing was removed; --yes removes them.")


@with_client
def delete(
    connect: Connect,
    sweep: SweepName,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation, even on a terminal.")] = False,
) -> None:
    """Delete a paused or ended sweep for good, with its trials and files."""
    found = connect().sweep(sweep)
    what = f"sweep {found.name} ({found.id}), with its {counted(sum(found._info.counts.values()), 'trial')}"
    if running := found._info.counts.get("running"):
        what += f", {running} of them still training"
    if sys.stdin and sys.stdin.isatty() and not yes:
        typer.confirm(printable(f"Delete {what}?"), abort=True, err=True)
    found.delete()
    say(f"Deleted {what}.")


def _how_to_go_on(sweep_id: str, budget: dict[str, float]) -> str:
    more = " ".join(f"budget.{key}=+{math.ceil(amount / 2)}{'s' * (key == 'time')}" for key, amount in budget.items())
    return f"Its budget is spent; to go on, add to it: sweepd edit {sweep_id} {more}"


def _if_unserved(url: str | None) -> str:
    return "" if url else " No server is running; `sweepd run FILE --resume` does the work."


@tokens.command()
@with_client
def create(
    connect: Connect,
    name: TokenName,
    role: Annotated[str, Option(help="What the token may do: admin, submitter, worker or viewer.")],
) -> None:
    """Make a token and print it. The server keeps only its hash, so it cannot be shown again."""
    from sweepd.protocol import NewToken, Role, TokenRequest

    if role not in (roles := get_args(Role)):
        raise InputError(f"--role must be {listed(roles, 'or')}{did_you_mean(role, roles)}")
    if not (0 < len(name) <= 200 and name.isprintable() and name.strip(".")):
        raise InputError("A token's name must be one line of 1 to 200 characters.")
    request = TokenRequest.model_validate({"name": name, "role": role})
    print(connect()._connection.post(NewToken, "/tokens", request).token)


@tokens.command("list")
@with_client
def list_tokens(connect: Connect, as_json: Json = False) -> None:
    """List the tokens' names and roles."""
    from sweepd.cli import views
    from sweepd.protocol import Page, TokenInfo

    views.print_list(list(connect()._connection.pages(Page[TokenInfo], "/tokens")), views.token_table, as_json)


@tokens.command()
@with_client
def revoke(connect: Connect, name: TokenName) -> None:
    """Revoke a token at once, and sign out the browsers that used it."""
    connect()._connection.request("DELETE", f"/tokens/{quote(name, safe='', errors='replace')}")
    say(f"The token {name} is revoked.")


ALL = (pause, resume, cancel, edit, retry, add, fork, replay, annotate, clean, delete)
