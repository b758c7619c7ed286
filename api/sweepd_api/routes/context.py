"""What every route is given, and the checks that come before it."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from sweepd.errors import Refused
from sweepd_api.access import Access
from sweepd_api.store import FileStore, Store


@dataclass(frozen=True)
class Server:
    store: Store
    files: FileStore
    access: Access
    lease: float
    instance: str


async def _server(request: Request) -> Server:
    server: Server = request.app.state.server
    return server


ThisServer = Annotated[Server, Depends(_server)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def require_token(server: ThisServer, bearer: Bearer) -> None:
    if bearer is None or not server.access.is_token(bearer.credentials):
        problem = "needs its token, as `Authorization: Bearer TOKEN`" if bearer is None else "refused the token"
        raise Refused(
            f"The server {problem}. Set SWEEPD_TOKEN to the server's: it is in the file `token` in its "
            "SWEEPD_HOME (~/.sweepd), unless the server was given one.",
            401,
        )


async def allow_reader(request: Request, server: ThisServer, bearer: Bearer) -> bool:
    """Lets in the token or a browser's cookie, and tells whether it was the token."""
    if bearer is None and server.access.is_session(request.cookies.get(server.access.cookie_name, "")):
        return False
    await require_token(server, bearer)
    return True


HasToken = Annotated[bool, Depends(allow_reader)]
