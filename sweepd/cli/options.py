"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_WHERE = "Where"

SweepFile = Annotated[Path, typer.Argument(metavar="FILE", help="The sweep file.", readable=False)]
SweepName = Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep's id or name.")]
OptionalSweepName = Annotated[
    str | None, typer.Argument(metavar="[SWEEP]", help="A sweep's id or name; by default, the newest.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Train on the CPU even if there is a GPU.")]
Server = Annotated[
    str | None, typer.Option(metavar="URL", help="The server; or set SWEEPD_SERVER.", rich_help_panel=_WHERE)
]
Token = Annotated[str | None, typer.Option(help="The server's token; or set SWEEPD_TOKEN.", rich_help_panel=_WHERE)]
Db = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A Postgres URL or an SQLite file; or set SWEEPD_DB.", rich_help_panel=_WHERE),
]
Home = Annotated[
    Path | None,
    typer.Option(help="Holds the local database, token and files; or set SWEEPD_HOME.", rich_help_panel=_WHERE),
]
# Started by `sweepd run`: say little, and stop when standard input closes.
Attached = Annotated[bool, typer.Option("--attached", hidden=True)]
