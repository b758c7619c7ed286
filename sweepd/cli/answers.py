"""The commands that draw conclusions from a sweep, or hand its results to other programs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sweepd.cli.options import Db, Home, Json, OptionalSweepName, Server, Token, open_client
from sweepd.errors import InputError
from sweepd.text import printable


def report(
    sweep: OptionalSweepName = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a wiki or a pull request.")] = False,
    as_json: Json = False,
    server: Server = None,
    token: Token = None,
    db: Db = None,
    home: Home = None,
) -> None:
    """Say what a sweep has learned: the best settings, what mattered, where trials die, and what to try next."""
    if markdown and as_json:
        raise InputError("Give either --markdown or --json, not both.")
    found = open_client(server, token, db, home).sweep(sweep).report()
    print(found.model_dump_json(indent=2) if as_json else (found.markdown() if markdown else found.text()).rstrip())


def export(
    sweep: OptionalSweepName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file; by default, standard output.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--format", help="csv, json or optuna; by default, as the file's name says, or csv.")
    ] = None,
    as_json: Json = False,
    server: Server = None,
    token: Token = None,
    db: Db = None,
    home: Home = None,
) -> None:
    """Write a sweep's trials as CSV, as JSON, or as a study for optuna-dashboard."""
    from sweepd import exporting

    kind = exporting.choose_format("json" if as_json else kind, output)
    found = open_client(server, token, db, home).sweep(sweep)
    if output is None:
        print(exporting.as_text(found._info, found.trials(), kind), end="")
        return
    found.export(output, format=kind)
    hint = f" To open it: optuna-dashboard sqlite:///{output}" if kind == "optuna" else ""
    print(printable(f"Wrote {output}.{hint}"), file=sys.stderr)
