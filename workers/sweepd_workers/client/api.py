"""The worker's API calls that belong to no attempt: announcing itself, claiming trials and downloading code."""

import contextlib
import logging
import math
import os
import secrets
import socket
from collections.abc import Callable
from typing import TypeVar

from sweepd.connection import Connection, find_server, persist
from sweepd.errors import SweepdError, Unavailable
from sweepd.lifecycle import Shutdown
from sweepd.protocol import Capacity, Claim, ClaimRequest, Presence
from sweepd.protocol.workers import Joining
from sweepd.settings import Settings
from sweepd.text import shortened
from sweepd_workers.machine.devices import DeviceMonitor

log = logging.getLogger(__name__)

# These timeouts are guesses.
FIRST_CONTACT_SECONDS = 20  # a server that was started together with the worker needs a few seconds
CLAIM_SECONDS = 15  # a claim that times out is repeated with the same id, and gets the same trial
JOINING_SECONDS = 60
LEAVE_SECONDS = 2

Result = TypeVar("Result")


class ApiClient:
    def __init__(
        self,
        settings: Settings,
        devices: DeviceMonitor,
        sweep: str | None,
        capacity: Capacity,
        shutdown: Shutdown,
        patience: float | None,
    ) -> None:
        """Connects at once, so that a wrong token is reported before torch has loaded."""
        self._devices, self._sweep, self._shutdown = devices, sweep, shutdown
        self._name = _name(devices)

        def connect() -> None:
            if (address := find_server(settings)) is None:
                raise Unavailable("No server is set or running here. Start `sweepd serve`, or name one with --server.")
            self.connection = Connection.to(address, settings)
            self.connection.patience = 0  # each caller decides how long to retry
            self._send_presence(CLAIM_SECONDS, sweep=sweep, capacity=capacity)

        self._retry(connect, patience or FIRST_CONTACT_SECONDS)

    def claim(self, capacity: Capacity, joins: Joining | None = None) -> Claim:
        """A fused group waits for its members, so it does not wait for long."""
        request = ClaimRequest(
            id=secrets.token_hex(16),
            worker=self._name,
            sweep=self._sweep,
            device=self._devices.latest,
            capacity=capacity,
            joins=joins,
        )
        patience = JOINING_SECONDS if joins else math.inf
        answer = self._retry(lambda: self.connection.request("POST", "/worker/claim", request, CLAIM_SECONDS), patience)
        return self.connection.parse(Claim, answer)

    def download_code(self, code_id: str) -> bytes:
        return self._retry(lambda: self.connection.request("GET", f"/code/{code_id}"))

    def report_problem(self, problem: str, capacity: Capacity) -> None:
        self._retry(lambda: self._send_presence(CLAIM_SECONDS, sweep=self._sweep, problem=problem, capacity=capacity))

    def give_up_gpus(self) -> None:
        self.leave()
        self._devices.gpus = []
        self._name = _name(self._devices)

    def leave(self) -> None:
        with contextlib.suppress(SweepdError):
            self._send_presence(LEAVE_SECONDS, leaving=True)

    def _send_presence(self, timeout: float, **fields: object) -> None:
        presence = Presence.model_validate({"worker": self._name, "device": self._devices.latest, **fields})
        self.connection.request("POST", "/worker/presence", presence, timeout)

    def _retry(self, request: Callable[[], Result], timeout: float = math.inf) -> Result:
        def should_retry(error: Unavailable, seconds: float) -> bool:
            if not seconds:
                log.warning("%s Trying again.", error)
            return seconds < timeout and not self._shutdown.requested

        return persist(request, should_retry, longest_pause=2)


def _name(devices: DeviceMonitor) -> str:
    """The worker's name. It ends in a random tag, since containers on the host's network can share all the rest."""
    label = f"GPU {shortened(','.join(gpu.index for gpu in devices.gpus), 60)}" if devices.gpus else "CPU"
    return f"{socket.gethostname()}:{os.getpid()} ({label}) {secrets.token_hex(2)}"
