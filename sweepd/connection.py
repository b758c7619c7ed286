"""Finds the server and talks to it. HTTP's failures come out as sweepd's errors."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from sweepd.errors import InputError, Refused, Unavailable
from sweepd.parts import load_part
from sweepd.protocol import Health, Page
from sweepd.settings import Settings
from sweepd.text import shortened

TIMEOUT_SECONDS = 60
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

Model = TypeVar("Model", bound=BaseModel)
Item = TypeVar("Item")


class ServerRecord(BaseModel):
    """How a running `sweepd serve` tells the other commands on its machine where it is."""

    url: str
    instance: str
    database: str

    @contextlib.contextmanager
    def published(self, settings: Settings) -> Iterator[None]:
        draft = settings.server_file.with_suffix(f".{os.getpid()}")
        draft.write_text(self.model_dump_json())
        draft.replace(settings.server_file)
        try:
            yield
        finally:
            if _read_record(settings) == self:
                settings.server_file.unlink(missing_ok=True)


def find_server(settings: Settings) -> str | None:
    """The server that is set, or else the one that is running on this machine."""
    if settings.server:
        return settings.server
    record = _read_record(settings)
    if record is None or (settings.db and record.database != settings.database_digest):
        return None
    # A killed server leaves its record behind, and whatever has its port now must not be sent the token.
    with contextlib.suppress(httpx2.HTTPError, ValidationError):
        answer = httpx2.get(f"{record.url}/healthz", trust_env=False, timeout=5)
        if Health.model_validate_json(answer.content).instance == record.instance:
            return record.url
    return None


def _read_record(settings: Settings) -> ServerRecord | None:
    try:
        return ServerRecord.model_validate_json(settings.server_file.read_bytes())
    except (OSError, ValidationError):
        return None


class Connection:
    def __init__(self, http: httpx2.Client, url: str | None) -> None:
        self._http = http
        self.url = url  # None when the local database is read in this process

    @classmethod
    def to(cls, url: str, token: str | None) -> "Connection":
        base = _parse_url(url)
        http = httpx2.Client(
            base_url=f"{str(base).rstrip('/')}/api/v1",
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=httpx2.Timeout(TIMEOUT_SECONDS, connect=10),
            trust_env=base.host not in _LOOPBACK,  # a cluster's proxy cannot reach this machine's loopback
        )
        return cls(http, str(base).rstrip("/"))

    @classmethod
    def open(cls, settings: Settings) -> "Connection":
        if url := find_server(settings):
            return cls.to(url, settings.find_token())
        transport = load_part("local_transport")(settings)
        return cls(httpx2.Client(base_url="http://localhost/api/v1", transport=transport, trust_env=False), None)

    def close(self) -> None:
        self._http.close()

    def get(self, model: type[Model], path: str, **query: Any) -> Model:
        return self._parse(model, self.request("GET", path, **query))

    def post(self, model: type[Model], path: str, body: BaseModel | bytes | None = None, **query: Any) -> Model:
        return self._parse(model, self.request("POST", path, body, **query))

    def pages(self, model: type[Page[Item]], path: str, after: int | None = None, **query: Any) -> Iterator[Item]:
        while True:
            page = self.get(model, path, after=after, **query)
            yield from page.items
            if (after := page.next) is None:
                return

    def request(self, method: str, path: str, body: BaseModel | bytes | None = None, **query: Any) -> bytes:
        content = body.model_dump_json().encode() if isinstance(body, BaseModel) else body
        headers = {"Content-Type": "application/zip" if isinstance(body, bytes) else "application/json"}
        params = {name: value for name, value in query.items() if value is not None}
        try:
            response = self._http.request(method, path, content=content, headers=headers, params=params)
        except httpx2.RequestError as error:
            raise Unavailable(
                f"Cannot reach the server at {self.url} ({str(error) or type(error).__name__}). "
                "Check that `sweepd serve` is running there, and that its --host lets this machine in."
            ) from error
        if response.is_success:
            return response.content
        if response.is_server_error or response.status_code in (408, 429):
            raise Unavailable(self._complaint(response))
        raise Refused(self._complaint(response), response.status_code)

    def _parse(self, model: type[Model], content: bytes) -> Model:
        try:
            return model.model_validate_json(content)
        except ValidationError as error:
            raise InputError(
                f"The answer from {self.url} cannot be read; check that it is a sweepd server of this version."
            ) from error

    def _complaint(self, response: httpx2.Response) -> str:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            detail = response.json()["detail"]
            if isinstance(detail, list):
                return "\n".join(f"{'.'.join(map(str, item['loc'][1:]))}: {item['msg']}" for item in detail)
            if detail != response.reason_phrase:
                return str(detail)
        advice = "read the server's log" if response.is_server_error else "check that this is sweepd's address"
        return f"{self.url} answered {response.status_code} {shortened(response.reason_phrase, 60)}; {advice}."


def _parse_url(url: str) -> httpx2.URL:
    with contextlib.suppress(httpx2.InvalidURL, UnicodeError):
        parsed = httpx2.URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed.copy_with(query=None, fragment=None)  # so that a pasted link to the page works
    raise InputError(f"`{url}` is not a server's address; expected one such as http://gpu-box:8470.")
