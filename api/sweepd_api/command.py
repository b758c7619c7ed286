"""`sweepd serve`. Light to import, since `sweepd --help` loads it."""

from typing import Annotated

import typer

from sweepd.cli.options import Attached, Db, Home, Token
from sweepd.settings import Settings


def serve(
    db: Db = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8470,
    lease: Annotated[
        float,
        typer.Option(min=1, max=86400, metavar="SECONDS", help="How long a silent worker keeps its trial."),
    ] = 60,
    token: Token = None,
    home: Home = None,
    attached: Attached = False,
) -> None:
    """Serve the REST API and the web page."""
    from sweepd_api.server import run_server

    run_server(Settings.load(token=token, db=db, home=home), host, port, lease, attached=attached)
