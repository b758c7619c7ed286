"""Shares out a machine: its cores and GPUs among workers, and one worker's slots among its trials.

Workers coordinate through file locks, which the kernel frees however a worker ends.
"""

import contextlib
import fcntl
import os
import re
import socket
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from sweepd.errors import InputError
from sweepd.memory import CONTEXT_BYTES
from sweepd.protocol import PROTOCOL, Assignment, Capacity
from sweepd.text import counted
from sweepd_workers.machine.devices import Gpu, is_exclusive, named_gpus, other_processes_on, read_load, visible_gpus
from sweepd_workers.machine.tuning import MEMORY_MARGIN, Progress, SlotTuner
from sweepd_workers.monitor.host_memory import enclosing_cgroups, memory_pools, usable_memory

FREE = "free"  # as `--gpu`: every GPU that no one is using, or the CPU on a machine with none
SHARE_ADVICE = "Wait, or pass --share to train beside it, or --cpu"
MAX_AUTO_ON_GPU, MAX_AUTO_ON_CPU = 8, 64  # slots, and no more than there are cores; guesses

_Device = Gpu | None  # None is the CPU of a worker that has no GPU


class CoreShare:
    """Divides the cores among the machine's workers. Each locks a file, so the locked files count the living ones."""

    def __init__(self, home: Path) -> None:
        usable_cores()  # a wrong SWEEPD_CORES stops the worker, and not each of its trials
        # A home may be shared by many machines, and by Slurm jobs on one machine that each have cores of their own.
        allocation = f"job{job}" if (job := os.environ.get("SLURM_JOB_ID")) else min(_allowed_cores())
        self._folder = home / "workers" / f"{socket.gethostname()}-{allocation}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._descriptor, draft = tempfile.mkstemp(dir=self._folder)
        with contextlib.suppress(OSError):  # a file system without locks: each worker counts only itself
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._path = Path(draft).rename(f"{draft}.lock")  # only now may the others look at it

    def threads(self) -> int:
        """Returns this worker's share of the cores, given the workers that are alive now."""
        others = sum(_is_held(path) for path in self._folder.glob("*.lock") if path != self._path)
        return max(usable_cores() // (others + 1), 1)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


def usable_cores() -> int:
    """Returns the cores that this process may use: the least of its affinity, its allocation and its CPU quota."""
    given = os.environ.get("SWEEPD_CORES", "").strip()
    if given and not (given.isdecimal() and int(given)):
        raise InputError(f"SWEEPD_CORES must be a whole number of cores, such as 4, and not `{given}`.")
    # Not every cluster binds a job to its cores.
    counts = [int(count) for count in (given, os.environ.get("SLURM_CPUS_ON_NODE", "")) if count.isdecimal()]
    return max(min([len(_allowed_cores()), *counts, *_quotas()]), 1)


def _quotas() -> Iterator[int]:
    """Yields the CPU quota, in cores, of each enclosing control group that has one."""
    for version, group in enclosing_cgroups("cpu"):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # "max"
            quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
            if quota > 0:
                yield quota // period


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {*range(os.cpu_count() or 1)}


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()  # its worker was killed
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


@dataclass
class Reservation:
    gpus: list[Gpu] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    _locks: list[int] = field(default_factory=list)

    def close(self) -> None:
        while self._locks:
            os.close(self._locks.pop())

    def _lock(self, gpu: Gpu) -> bool:
        path = Path(tempfile.gettempdir(), f"sweepd-{re.sub(r'[^A-Za-z0-9-]', '_', gpu.uuid)}.lock")
        try:
            # Another user's file may be opened for reading, but not with O_CREAT.
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT))
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, 0o444)
            self._locks.append(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # a file system without locks
        return True


def reserve(wanted: str | None, *, share: bool = False, fix: str = SHARE_ADVICE) -> Reservation:
    """Locks GPUs for this worker: by default the first free one. A named GPU is taken even if other programs use it."""
    reservation, is_choosing = Reservation(), wanted in (None, FREE)
    for gpu in visible_gpus() if is_choosing else named_gpus(wanted or ""):
        if is_choosing and not share and (others := other_processes_on(gpu)):
            reservation.skipped.append(f"{gpu} is in use by process {others[0]}")
        elif not (reservation._lock(gpu) or share):
            reservation.skipped.append(f"{gpu} is in use by another sweepd worker")
        else:
            reservation.gpus.append(gpu)
            if wanted is None:
                break
    if reservation.skipped and not (reservation.gpus and (is_choosing or wanted == "all")):
        reservation.close()
        raise InputError(f"{'; '.join(reservation.skipped)}. {fix}.")
    return reservation


def count_gpus(wanted: str, *, share: bool) -> int:
    """Returns how many GPUs a worker would get if it started now."""
    with contextlib.closing(reserve(wanted, share=share)) as reservation:
        return len(reservation.gpus)


@dataclass(eq=False)
class Slot:
    places: list[_Device]
    gpus: list[Gpu]  # empty for a trial that asks for no GPU, although it fills a slot on one
    is_exclusive: bool
    host_memory: int
    core_share: float
    capacity: Capacity  # the worker's, as the slot was taken
    progress: Progress
    retries_alone: bool  # after running out of memory, before anything else is tried
    most_beside: int = 0  # how many other trials have run at once on one of its devices
    ran_out_of_memory: bool = False

    @property
    def has_shared(self) -> bool:
        return self.most_beside > 0


class SlotTable:
    """Tracks which of a worker's devices each running trial has. Only the pull loop changes it."""

    def __init__(self, gpus: Sequence[Gpu], slots: int | Literal["auto"], most: int | None = None) -> None:
        """Allows `slots` trials on each device; or, with `most`, that many in all, spread over the devices."""
        self.taken: list[Slot] = []
        self._memory = usable_memory()
        self._places: list[_Device] = [*gpus] or [None]
        self.is_auto = slots == "auto"
        if slots == "auto":
            slots = max(min(usable_cores() // len(self._places), MAX_AUTO_ON_GPU if gpus else MAX_AUTO_ON_CPU), 2)
            slots = 1 if any(map(is_exclusive, gpus)) else slots
        self._tuners = {it: SlotTuner(slots, partial(_has_memory, it)) for it in self._places if self.is_auto}
        self._per_device = -(-most // len(self._places)) if most else slots
        self.most = most or slots * len(self._places)
        if self._per_device > 1 and (card := next(filter(is_exclusive, gpus), None)):
            raise InputError(
                f"{card} is in the compute mode EXCLUSIVE_PROCESS, so it cannot run {self._per_device} trials at once; "
                "lower --slots or --workers, or start MPS."
            )

    def capacity(self, faulty: Collection[Gpu] = ()) -> Capacity:
        gpus = [place for place in self._places if place and place not in faulty]
        whole_cards = sum(not gpu.is_mig for gpu in gpus)  # MIG instances cannot work together
        empty = [place for place in self._open(faulty) if not self._at(place)]
        return Capacity(
            gpus=whole_cards or len(gpus[:1]),
            free_devices=sum(not (place and place.is_mig) for place in empty) or len(empty[:1]),
            host_memory=self._memory,
            memory_left=max(self._memory - sum(slot.host_memory for slot in self.taken), 0),
            protocol=PROTOCOL,
        )

    def has_room(self, faulty: Collection[Gpu] = ()) -> bool:
        return len(self.taken) < self.most and bool(self._open(faulty))

    def take(self, assignment: Assignment, faulty: Collection[Gpu] = ()) -> Slot:
        """Assigns the least loaded devices. The server has already checked that the trial fits."""
        wanted = assignment.resources.gpus
        count = wanted or 1
        fitting = [place for place in self._open(faulty) if count == 1 or not (place and place.is_mig)]
        places = sorted(fitting, key=lambda place: len(self._at(place)))[:count]
        is_alone = count > 1 or assignment.runs_alone
        slot = Slot(
            places,
            gpus=[place for place in places if place and wanted != 0],
            is_exclusive=is_alone,
            host_memory=assignment.resources.host_memory or 0,
            core_share=count / len(self._places) if is_alone else 1 / self.most,
            capacity=self.capacity(faulty),
            progress=Progress(assignment.sweep),
            retries_alone=self.is_auto and not is_alone and self._per_device > 1,
        )
        self.taken.append(slot)
        for together in map(self._at, places):
            for each in together:
                each.most_beside = max(each.most_beside, len(together) - 1)
        return slot

    def free(self, slot: Slot) -> str | None:
        """Says so if a device now takes fewer trials."""
        self.taken.remove(slot)
        place = slot.places[0]
        is_crowded = self.is_auto and slot.ran_out_of_memory and slot.has_shared
        return self._announce(place, self._tuners[place].back_off(slot.most_beside + 1)) if is_crowded else None

    def tune(self) -> list[str]:
        """For `--slots auto`. Returns a sentence for each device that now takes another number of trials."""
        now = time.monotonic()
        whys = {at: tuner.update([it.progress for it in self._at(at)], now) for at, tuner in self._tuners.items()}
        return [sentence for place, why in whys.items() if (sentence := self._announce(place, why))]

    def _announce(self, place: _Device, why: str | None) -> str | None:
        return why and f"{place or 'The CPU'} now takes {counted(self._tuners[place].slots, 'trial')} at once: {why}."

    def _at(self, place: _Device) -> list[Slot]:
        return [slot for slot in self.taken if place in slot.places]

    def _open(self, faulty: Collection[Gpu]) -> list[_Device]:
        def is_open(place: _Device) -> bool:
            taken, most = self._at(place), self._tuners[place].slots if self.is_auto else self._per_device
            return len(taken) < most and not any(slot.is_exclusive for slot in taken)

        return [place for place in self._places if place not in faulty and is_open(place)]


def _has_memory(place: _Device, trials: Sequence[Progress]) -> bool:
    """Whether one more trial would fit, even if it were somewhat larger than any of these."""
    on_host = min(pool.room for pool in memory_pools()) > MEMORY_MARGIN * max(each.host_bytes for each in trials)
    if place is None or (card := read_load([place])).memory_total is None:
        return on_host
    largest = max(each.gpu_bytes for each in trials) or (card.memory_used or 0)
    return on_host and card.memory_total - (card.memory_used or 0) > MEMORY_MARGIN * (largest + CONTEXT_BYTES)
