"""The types that every kind of data is turned into: sources, batches, micro-batches and steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, NamedTuple, Self

from sweepd.training.data.workers import LoaderWorkers


class SizeLimits(NamedTuple):
    """How many samples a micro-batch may have."""

    most: int | None = None
    least: int = 1

    def slices(self, size: int) -> list[slice]:
        if self.most is None or size <= self.most:
            return [slice(0, size)]
        count = max(min(-(-size // self.most), size // self.least), 1)
        return [slice(*ends) for ends in pairwise(size * part // count for part in range(count + 1))]


UNSPLIT = SizeLimits()


class MicroBatch(NamedTuple):
    """What one call of the loss function gets: a batch, or a part of one."""

    data: Any
    size: int
    samples: Any  # their indices in the data set, or their places in a stream


class LazyBatch(ABC):
    """A batch that can be loaded again, whole or in micro-batches."""

    size: int
    seed: int
    can_split = True
    loading_draws = True  # whether loading it draws random numbers

    @abstractmethod
    def load(self, limits: SizeLimits) -> Iterable[MicroBatch]:
        """Loads the same samples, however often it is called."""

    def fetch(self, limits: SizeLimits) -> Iterable[MicroBatch]:
        """Like `load`, but takes the batch from the loader workers if they have it ready."""
        return self.load(limits)

    def identity(self) -> object:
        """Is equal for two batches that would be loaded alike from equal data."""
        return self.__class__, id(self)


@dataclass(slots=True)
class Step:
    """One optimizer step: its effective batch, and its place in the training."""

    batches: list[LazyBatch]  # this rank's share; the other fields describe all ranks together
    batch_count: int
    samples: int
    number: int  # from 1
    epoch: int
    first_batch: int  # within the epoch
    start: int  # positions, out of the training's length
    end: int
    is_last: bool
    ends_round: bool  # a round is an epoch, or `validate_every` steps
    at_rung: bool
    validates: bool

    def state_dict(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "batches"}
        return {"update": state.pop("number"), **state}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls([], number=state["update"], **{key: value for key, value in state.items() if key != "update"})


class DataSource(ABC):
    """Yields the batches of any epoch."""

    batch_size: int | None = None
    length: int | None = None  # of an epoch, in samples; or in batches, if only they can be counted
    counts_batches = False
    batch_count: int | None = None
    can_restart = True
    is_shuffled = False
    _workers: LoaderWorkers

    @abstractmethod
    def epoch(self, number: int) -> Iterator[LazyBatch]: ...

    @property
    def has_workers(self) -> bool:
        return self._workers.count > 0

    def release_workers(self) -> None:
        """Ends the loader workers, unless they were asked to persist."""
        self._workers.release()

    def close(self) -> None:
        self._workers.close()

    def state_dict(self) -> dict[str, Any]:
        """Returns what `epoch` needs beside the epoch's number."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass


class Chunks(Sequence[Any]):
    """Yields `items`, `size` at a time. A last item that would be alone can join the chunk before it."""

    def __init__(self, items: Any, size: int, *, drop_last: bool, no_lone_item: bool) -> None:
        count = len(items)
        self.end = count - count % size if drop_last else count
        joins = no_lone_item and self.end > size and self.end % size == 1
        self._starts = range(0, self.end - joins, size)
        self._items = items

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Any]:
        size, regular = self._starts.step, self._starts[:-1]
        if hasattr(self._items, "split"):  # a tensor, which is much quicker to slice many times at once
            for start in regular[::1_000]:
                yield from self._items[start : min(start + 1_000 * size, self._starts[-1])].split(size)
        else:
            yield from (self._items[start : start + size] for start in regular)
        yield from (self._items[start : self.end] for start in self._starts[-1:])

    def __getitem__(self, index: Any) -> Any:
        start = self._starts[index]
        return self._items[start : self.end if start == self._starts[-1] else start + self._starts.step]


def as_list(samples: Any) -> list[Any]:
    return samples.tolist() if hasattr(samples, "tolist") else list(samples)
