"""The commands that help to write a sweep file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sweepd.cli.options import Home, SweepFile, print_json
from sweepd.errors import InputError
from sweepd.settings import Settings
from sweepd.text import printable

USUAL_SCRIPTS = ("train.py", "main.py")


def init(
    script: Annotated[Path | None, typer.Argument(metavar="[SCRIPT]", help="By default, train.py or main.py.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A new file.")] = Path("sweep.yaml"),
) -> None:
    """Write a commented sweep file for a script, from its source and its flags. It is run only with `--help`."""
    from sweepd.scripts.flags import read_script
    from sweepd.scripts.starter import draft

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
    print(printable(f"Wrote {output}. Look it over, and then: sweepd run {output} --try"), file=sys.stderr)


def convert(file: SweepFile, home: Home = None) -> None:
    """Print a W&B sweep file in sweepd's own format. Save it beside the original."""
    from sweepd.spec.document import read_document
    from sweepd.spec.load import in_our_format, load_sweep
    from sweepd.spec.yaml_values import as_yaml

    for warning in load_sweep(file, home=Settings.load(home=home).home).warnings:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    print(as_yaml(in_our_format(read_document(file.expanduser())).content, flow=True), end="")


def schema() -> None:
    """Print the sweep file's JSON Schema, for an editor."""
    from sweepd.spec.schema import json_schema

    print_json(json_schema())
