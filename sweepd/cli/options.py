"""The arguments and options that several commands share."""

import contextlib
import functools
import inspect
import itertools
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sweepd.errors import InputError, SweepdError
from sweepd.text import did_you_mean, listed, printable

if TYPE_CHECKING:
    from sweepd.client import Client
    from sweepd.protocol import TrialState

_SWEEP = "A sweep's id, or a name, which means the newest sweep of that name."

MAX_SLOTS = 256


def _setting(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Connection")


def _sweep_names(incomplete: str) -> list[str]:
    """Complete a sweep's id or name in the shell. Names that would need quotes are not offered."""
    with contextlib.suppress(SweepdError), open_client(None, None, None, None) as client:
        words = (word for sweep in itertools.islice(client._newest(), 50) for word in (sweep.name, sweep.id))
        return [word for word in dict.fromkeys(words) if word.startswith(incomplete) and re.fullmatch(r"[\w.-]+", word)]
    return []


def _check_slots(written: str) -> str:
    if written.lower() == "auto":
        return "auto"
    if not (written.isdecimal() and len(written) < 10 and 1 <= int(written) <= MAX_SLOTS):
        raise typer.BadParameter(f"expected `auto`, or a whole number from 1 to {MAX_SLOTS}.")
    return str(int(written))


SweepFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="The sweep file, in YAML, JSON or TOML.", readable=False)
]
SweepName = Annotated[str, typer.Argument(metavar="SWEEP", help=_SWEEP, autocompletion=_sweep_names)]
OptionalSweepName = Annotated[
    str | None,
    typer.Argument(metavar="[SWEEP]", help=f"{_SWEEP} By default, the newest of all.", autocompletion=_sweep_names),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Train on the CPU even if there is a GPU.")]
Slots = Annotated[
    str,
    typer.Option(
        callback=_check_slots,
        help="How many trials run at once on each GPU, or on the CPU. `auto` adds one for as long as that is faster.",
    ),
]
Share = Annotated[bool, typer.Option("--share", help="Use a GPU even if another worker or process is using it.")]
Server = Annotated[
    str | None, _setting("The server's address. By default, SWEEPD_SERVER, or the server on this machine.", "URL")
]
Token = Annotated[str | None, _setting("The access token. By default, SWEEPD_TOKEN, or the home folder's token.")]
Db = Annotated[
    str | None,
    _setting("A Postgres URL or an SQLite file. By default, SWEEPD_DB, or sweepd.db in the home folder.", "URL"),
]
Home = Annotated[
    Path | None, _setting("The folder for the local database, token and files. By default, SWEEPD_HOME, or ~/.sweepd.")
]
# Set by `sweepd run` on its server and workers, which then print little and stop when standard input closes.
Attached = Annotated[bool, typer.Option("--attached", hidden=True)]

Connect = Callable[[], "Client"]


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add --server, --token, --db and --home to a command, whose first argument is a function that connects."""

    def wrapper(server: Server = None, token: Token = None, db: Db = None, home: Home = None, **own: Any) -> None:
        command(functools.partial(open_client, server, token, db, home), **own)

    _connect, *own = inspect.signature(command).parameters.values()
    *shared, _own = inspect.signature(wrapper).parameters.values()
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return wrapper


def open_client(server: str | None, token: str | None, db: str | None, home: Path | None) -> "Client":
    from sweepd.client import Client

    return Client(server, token=token, db=db, home=home)


def require_one_kind(gpu: str | None, cpu: bool) -> None:
    if gpu and cpu:
        raise InputError("Give either --gpu or --cpu, not both.")


def checked_state(state: str | None) -> "TrialState | None":
    from sweepd.protocol import TRIAL_STATES

    if state is not None and state not in TRIAL_STATES:
        raise InputError(f"--state must be {listed(TRIAL_STATES, 'or')}{did_you_mean(state, TRIAL_STATES)}")
    return state


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def say(text: str) -> None:
    """Print a line for people. It goes to standard error, so that scripts can read standard output."""
    print(printable(text), file=sys.stderr)
