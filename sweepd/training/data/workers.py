"""Loader workers, and going on without them when one dies."""

import contextlib
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Workers:
    def __init__(self, count: int, options: Mapping[str, Any], on_failure: Callable[[str], None]) -> None:
        self.count = count
        self._options = options
        self._on_failure = on_failure
        self._running: Generator[Any, None, None] | None = None

    def load(self, items: Dataset[Any], data: Any, sampler: Iterable[int] | None = None) -> Iterator[Any]:
        """Each item as it is, in order. `data` is the user's data set that they come from."""
        if not self.count:
            return iter(())
        # With a generator of its own, or starting it would draw from the global one.
        options = {"num_workers": self.count, "generator": torch.Generator(), **self._options}
        options["worker_init_fn"] = partial(_start_worker, data, options.get("worker_init_fn"))
        return self.watch(DataLoader(items, batch_size=None, sampler=sampler, collate_fn=_unchanged, **options))

    def watch(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """What `loader` yields. If it fails, this ends early and `count` becomes 0."""
        self.stop()
        self._running = self._watch(loader)
        return self._running

    def stop(self) -> None:
        if self._running:
            self._running.close()

    def _watch(self, loader: DataLoader[Any]) -> Generator[Any, None, None]:
        try:
            items = iter(loader)
            with _deaths_left_to_the_loader():
                try:
                    yield from items
                finally:
                    if not loader.persistent_workers and hasattr(items, "_shutdown_workers"):
                        items._shutdown_workers()  # now, and not whenever a traceback lets go of it
        except Exception as error:  # any will do: the data set's own is raised again, more plainly, without workers
            self.count = 0
            self._on_failure(f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(":. "))


@contextlib.contextmanager
def _deaths_left_to_the_loader() -> Iterator[None]:
    """PyTorch raises a worker's death from a signal handler, which may be in the middle of an optimizer's step.

    With that silenced, the loader finds out for itself within five seconds of missing a batch.
    """
    theirs = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if not callable(theirs) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def silenced(*arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):
            theirs(*arguments)

    signal.signal(signal.SIGCHLD, silenced)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, theirs)


def _start_worker(data: Any, theirs: Callable[[int], None] | None, number: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", data)  # where the user's code looks for its own data set
    if theirs:
        theirs(number)


def _unchanged(item: Any) -> Any:
    return item
