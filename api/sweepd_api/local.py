"""Serves the API inside a client's own process, so that results can be read with no server running."""

import secrets

import httpx2
from anyio.from_thread import start_blocking_portal

from sweepd.settings import Settings
from sweepd_api.app import create_app
from sweepd_api.store import FileStore, Store


class LocalTransport(httpx2.BaseTransport):
    def __init__(self, settings: Settings) -> None:
        if not settings.db:
            settings.make_home()
        self._store = Store(settings.database, create=not settings.db)
        self._token = secrets.token_hex()  # whoever can open the database needs no other permission
        app = create_app(self._store, FileStore(settings.files), self._token, for_workers=False)
        self._asgi = httpx2.ASGITransport(app)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.headers["Authorization"] = f"Bearer {self._token}"
        with start_blocking_portal() as portal:  # in a thread, since a notebook's own loop is running
            return portal.call(self._exchange, request)

    def close(self) -> None:
        self._store.close()

    async def _exchange(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._asgi.handle_async_request(request)
        return httpx2.Response(response.status_code, headers=response.headers, content=await response.aread())
