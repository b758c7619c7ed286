"""The three kinds of data: an indexed data set, a stream of samples, and a DataLoader's ready-made batches."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, islice, takewhile
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from sweepd.training.config import Collate
from sweepd.training.data import structure
from sweepd.training.data.batch import UNSPLIT, Chunks, DataSource, LazyBatch, MicroBatch, SizeLimits, as_list
from sweepd.training.data.workers import LoaderWorkers, PackedSamples
from sweepd.training.randomness import Use, derive, reseed

Order = Callable[[int, int], Sequence[Any]]  # from an epoch's number and seed, the indices of each of its batches
Item = TypeVar("Item")

_END = object()


class IndexedSource(DataSource):
    """Data whose samples can be fetched by index."""

    def __init__(
        self, data: Any, order: Order, collate: Collate | None, workers: LoaderWorkers, seed: int, stride: int
    ) -> None:
        self._stride = stride
        self._reader = _IndexedReader(data, collate)
        self._order = order
        self._workers = workers
        self._seed = seed
        self._first = self._shuffle(0)
        self.batch_count = len(self._first)
        self.length = getattr(self._first, "end", None) or sum(map(len, self._first))
        self._ready: Iterator[list[MicroBatch]] = iter(())
        self._coming: tuple[_Epoch | None, int, SizeLimits] = None, 0, UNSPLIT

    def epoch(self, number: int) -> Iterator[LazyBatch]:
        epoch = _Epoch(self._reader, self._shuffle(number) if number else self._first, self._seed, number)
        return (_IndexedBatch(self, epoch, place, indices) for place, indices in enumerate(epoch.order))

    @property
    def has_workers(self) -> bool:
        return self._workers.count > 0 and not self._reader.is_tensors

    @property
    def contents(self) -> tuple[Any, Collate | None]:
        """All that decides what an index loads."""
        return self._reader.data, self._reader.collate

    def from_workers(self, epoch: "_Epoch", place: int, limits: SizeLimits) -> list[MicroBatch] | None:
        """Returns the next batch from the loader workers, or None if it has to be loaded in this process."""
        if not self.has_workers:
            return None
        if self._coming[0] is not epoch:
            self.release_workers()
        if self._coming != (epoch, place, limits):
            remaining = range(place, len(epoch.order), self._stride)
            jobs = ((as_list(epoch.order[each]), epoch.batch_seed(each), limits) for each in remaining)
            self._ready = self._workers.run(self._reader.load_all, jobs, self._reader.data)
        self._coming = epoch, place + self._stride, limits
        return next(self._ready, None)

    def _shuffle(self, number: int) -> Sequence[Any]:
        return self._order(number, derive(self._seed, Use.ORDER, number))


@dataclass(frozen=True, eq=False)
class _IndexedReader:
    data: Any
    collate: Collate | None

    @cached_property
    def is_tensors(self) -> bool:
        return self.collate is None and type(self.data) is TensorDataset

    def load_all(self, job: tuple[list[Any], int, SizeLimits]) -> list[MicroBatch]:
        return list(self.load(*job))

    def load(self, indices: Any, seed: int, limits: SizeLimits) -> Iterator[MicroBatch]:
        if self.is_tensors and isinstance(indices, torch.Tensor):  # the same batch, without the loop
            for part in limits.slices(indices.numel()):
                rows = indices if limits.most is None else indices[part]
                yield MicroBatch([_rows(tensor, rows) for tensor in self.data.tensors], part.stop - part.start, rows)
            return
        indices = as_list(indices)
        reseed(seed)
        fetch_many = getattr(self.data, "__getitems__", None)
        samples = fetch_many(indices) if fetch_many else [self.data[index] for index in indices]
        parts = limits.slices(len(indices))
        for part in parts:
            if len(parts) > 1:  # in this process, the model has drawn numbers since the last micro-batch
                reseed(derive(seed, Use.LOADING, part.start))
            if len(parts) == 1 or isinstance(samples, list):
                chosen = samples if len(parts) == 1 else samples[part]
            else:  # `__getitems__` gave a whole batch
                chosen = self.data.__getitems__(indices[part])
            yield MicroBatch((self.collate or structure.collate)(chosen), part.stop - part.start, indices[part])


@dataclass(frozen=True, eq=False)
class _Epoch:
    reader: _IndexedReader
    order: Sequence[Any]
    seed: int
    number: int

    def batch_seed(self, place: int) -> int:
        return derive(self.seed, Use.LOADING, self.number, place)


class _IndexedBatch(LazyBatch):
    def __init__(self, source: IndexedSource, epoch: _Epoch, place: int, indices: Any) -> None:
        self._source, self._epoch, self._place, self._indices = source, epoch, place, indices
        self.loading_draws = not (epoch.reader.is_tensors and isinstance(self._indices, torch.Tensor))
        self.size = len(self._indices) if self.loading_draws else self._indices.numel()
        self.seed = epoch.batch_seed(place)

    def load(self, limits: SizeLimits) -> Iterable[MicroBatch]:
        return self._epoch.reader.load(self._indices, self.seed, limits)

    def fetch(self, limits: SizeLimits) -> Iterable[MicroBatch]:
        return self._source.from_workers(self._epoch, self._place, limits) or self.load(limits)

    def identity(self) -> object:
        source = self._source
        if self.loading_draws or not source.batch_size:
            return self.seed, repr(as_list(self._indices))
        # The order is `fit`'s own, so these decide the indices, and are quicker to compare.
        return self._epoch.seed, self._epoch.number, self._place, self.size, source.batch_size, source.is_shuffled


class SampleStream(DataSource):
    """An iterable of samples, which can be read only in order."""

    batch_size: int

    def __init__(
        self,
        data: Iterable[Any],
        batch_size: int,
        collate: Collate | None,
        workers: LoaderWorkers,
        seed: int,
        *,
        drop_last: bool,
        no_lone_sample: bool,
    ) -> None:
        self.batch_size = batch_size
        self.can_restart = not isinstance(data, Iterator) or isinstance(data, IterableDataset)
        if length := _length(data):
            chunks = Chunks(range(length), batch_size, drop_last=drop_last, no_lone_item=no_lone_sample)
            self.length, self.batch_count = chunks.end, len(chunks)
        self._reader = _StreamReader(data, batch_size, collate or structure.collate, seed)
        self._workers = workers
        self._drop_last = drop_last
        self._no_lone_sample = no_lone_sample

    def epoch(self, number: int) -> Iterator[LazyBatch]:
        _set_epoch(self._reader.data, number)
        held = None
        for batch in _with_fallback(self._workers, self._from_worker(number), self._reader.batches(number)):
            if self._drop_last and batch.size < self.batch_size:
                break
            if held and self._no_lone_sample and batch.size == 1 < self.batch_size:
                held.absorb(batch)
                break
            if held:
                yield held
            held = batch
        self.release_workers()
        if held:
            yield held

    def _from_worker(self, number: int) -> Iterator["_Samples"]:
        self.release_workers()
        jobs = ((number, place) for place in count())
        sent = takewhile(bool, self._workers.run(self._reader.pack_next, jobs, self._reader.data))
        for place, (packed, whole) in enumerate(sent):
            yield self._reader.batch(packed, number, place, structure.unshared(whole))


class ReadyBatches(DataSource):
    """A DataLoader that makes its batches in its own way, and so cannot be taken apart."""

    counts_batches = True

    def __init__(self, loader: DataLoader[Any], workers: LoaderWorkers, seed: int, device: torch.device) -> None:
        self._device = device
        self.batch_size = loader.batch_size
        self.length = self.batch_count = _length(loader)
        self._loader = loader
        self._workers = workers
        self._seed = seed
        parts = loader, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
        found = (getattr(part, "generator", None) for part in parts)
        self._generators = [each for each in found if isinstance(each, torch.Generator)]
        self._starts: dict[int, list[torch.Tensor]] = {}  # their states as each epoch began
        self._saved_starts: dict[int, list[torch.Tensor]] = {}
        self._next_epoch: int | None = None  # set between two epochs

    def epoch(self, number: int) -> Iterator[LazyBatch]:
        self._set_generators(self._saved_starts.pop(number, []))
        self._starts[number], self._next_epoch = self._generator_states(), None
        for part in (self._loader.dataset, self._loader.sampler, self._loader.batch_sampler):
            _set_epoch(part, number)
        seed, first = derive(self._seed, Use.LOADING, number), 0
        from_workers = map(structure.unshared, _seeded(self._workers.watch(self._loader), seed))
        for place, data in enumerate(_with_fallback(self._workers, from_workers, self._from_here(number, seed))):
            can_split = structure.has_rows_of_samples(data, self.batch_size)
            size = structure.row_count(data) or 1 if can_split else self._guess_size(data, first)
            yield _Ready(data, size, first, derive(seed, Use.FORWARD, place), self._device, can_split)
            first += size
        self._next_epoch = number + 1

    def state_dict(self) -> dict[str, Any]:
        if not self._generators:
            return {}
        return {"starts": self._starts | ({self._next_epoch: self._generator_states()} if self._next_epoch else {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_starts = dict(state.get("starts", {}))

    def _from_here(self, number: int, seed: int) -> Iterator[Any]:
        alone = self._loader
        if alone.num_workers:  # the workers have failed, and the order must be the one that they began
            alone = copy.copy(alone)
            alone.num_workers = alone.timeout = 0
            if alone.persistent_workers and number:  # such a loader draws its workers' seed only once
                alone.generator = torch.Generator()
            self._set_generators(self._starts[number])
        yield from _seeded(alone, seed)

    def _generator_states(self) -> list[torch.Tensor]:
        return [each.get_state() for each in self._generators]

    def _set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def _guess_size(self, data: Any, first: int) -> int:
        """Guesses the size of a batch with no plain rows, from the loader or else from a likely dimension."""
        if self.batch_size and (samples := _length(self._loader.dataset)):
            return max(min(self.batch_size, samples - first), 1)
        shape = next((tensor.shape[:2] for _, tensor in structure.tensors(data) if tensor.ndim), ())
        return next((size for size in shape if 0 < size <= (self.batch_size or size)), self.batch_size or 1)


@dataclass
class _Samples(LazyBatch):
    samples: list[Any] | PackedSamples
    size: int
    first: int
    seed: int
    collate: Collate
    whole: MicroBatch | None = None  # as a loader worker has collated it

    def load(self, limits: SizeLimits) -> Iterator[MicroBatch]:
        samples = self.opened()
        for part in limits.slices(self.size):
            reseed(derive(self.seed, Use.LOADING, part.start))
            places = range(self.first + part.start, self.first + part.stop)
            yield MicroBatch(self.collate(samples[part]), len(places), places)

    def fetch(self, limits: SizeLimits) -> Iterable[MicroBatch]:
        whole, self.whole = self.whole, None  # only once, since the loss may change it in place
        return [whole] if whole and len(limits.slices(self.size)) == 1 else self.load(limits)

    def absorb(self, other: "_Samples") -> None:
        self.samples, self.size, self.whole = self.opened() + other.opened(), self.size + other.size, None

    def opened(self) -> list[Any]:
        return self.samples.open() if isinstance(self.samples, PackedSamples) else self.samples


@dataclass
class _Ready(LazyBatch):
    data: Any
    size: int
    first: int
    seed: int
    device: torch.device
    can_split: bool

    def load(self, limits: SizeLimits) -> Iterator[MicroBatch]:
        parts = limits.slices(self.size) if self.can_split else [slice(0, self.size)]
        for part in parts:
            places = range(self.first + part.start, self.first + part.stop)
            data = structure.mapped(self.data, partial(self._part_of, part)) if self.can_split else self.data
            yield MicroBatch(data, len(places), places)

    def _part_of(self, part: slice, leaf: Any) -> Any:
        """Slices a leaf, as a copy unless the move makes one, since the loss may change it in place before a retry."""
        if isinstance(leaf, torch.Tensor):
            return leaf[part].clone() if leaf.device == self.device else leaf[part]
        return None if leaf is None else leaf[part]


class _StreamReader:
    """Groups a stream's samples into batches, in this process or in a loader worker."""

    def __init__(self, data: Iterable[Any], size: int, collate: Collate, seed: int) -> None:
        self.data, self._size, self._collate, self._seed = data, size, collate, seed
        self._coming: Iterator[_Samples] = iter(())

    def batches(self, number: int) -> Iterator[_Samples]:
        for place, samples in enumerate(_seeded(self._groups(), derive(self._seed, Use.LOADING, number))):
            yield self.batch(samples, number, place)

    def batch(
        self, samples: list[Any] | PackedSamples, number: int, place: int, whole: MicroBatch | None = None
    ) -> _Samples:
        seed = derive(derive(self._seed, Use.LOADING, number), Use.FORWARD, place)
        return _Samples(samples, len(samples), place * self._size, seed, self._collate, whole)

    def pack_next(self, job: tuple[int, int]) -> tuple[PackedSamples, MicroBatch | None] | None:
        """Returns the next batch's samples, for a split or a replay, and the collated batch. None follows the last."""
        number, place = job
        if place == 0:
            _set_epoch(self.data, number)
            self._coming = self.batches(number)
        if (batch := next(self._coming, None)) is None:
            return None
        is_full = batch.size == self._size  # a short one may yet be dropped, or join the one before
        return PackedSamples(batch.opened()), next(batch.load(UNSPLIT)) if is_full else None

    def _groups(self) -> Iterator[list[Any]]:
        samples = iter(self.data)
        while group := list(islice(samples, self._size)):
            yield group


def _rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(0, rows if tensor.is_cpu else structure.to_device(rows, tensor.device))


def _seeded(items: Iterable[Any], seed: int) -> Iterator[Any]:
    """Makes the draws for each item independent of whatever has run since the one before."""
    reseed(seed)
    remaining = iter(items)
    for place in count(1):
        if (item := next(remaining, _END)) is _END:
            return
        yield item
        reseed(derive(seed, Use.LOADING, place))


def _with_fallback(workers: LoaderWorkers, from_workers: Iterable[Item], from_here: Iterable[Item]) -> Iterator[Item]:
    """Yields from the workers. If they fail, it rereads the stream here, and skips what they had delivered."""
    delivered = 0
    if workers.count:
        for item in from_workers:
            yield item
            delivered += 1
    if not workers.count:
        yield from islice(from_here, delivered, None)


def _set_epoch(part: object, number: int) -> None:
    if set_epoch := getattr(part, "set_epoch", None):
        set_epoch(number)


def _length(data: object) -> int | None:
    try:
        return len(data) or None if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader has the method even if its data has no length
        return None
