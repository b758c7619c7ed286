"""Data that can only be read in order: samples from an iterable, or ready batches from a DataLoader."""

import copy
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from sweepd.training.data import structure
from sweepd.training.data.batch import Batch, Chunks, Collate, Cut, Piece, Source
from sweepd.training.data.workers import Workers
from sweepd.training.randomness import Use, derive, reseed

_END = object()


class SampleStream(Source):
    batch_size: int

    def __init__(
        self,
        data: Iterable[Any],
        batch_size: int,
        collate: Collate | None,
        workers: Workers,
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
        self._data = data
        self._collate = collate or structure.collate
        self._workers = workers
        self._seed = seed
        self._drop_last = drop_last
        self._no_lone_sample = no_lone_sample

    def epoch(self, number: int) -> Iterator[Batch]:
        _tell_epoch(self._data, number)
        groups = _Groups(self._data, self.batch_size, derive(self._seed, Use.LOADING, number))
        held = None
        for place, samples in enumerate(_carrying_on(self._workers, self._workers.load(groups, self._data), groups)):
            if self._drop_last and len(samples) < self.batch_size:
                break
            if held and self._no_lone_sample and len(samples) == 1 < self.batch_size:
                held.samples += samples
                held.size += 1
                break
            if held:
                yield held
            seed = derive(groups.seed, Use.FORWARD, place)
            held = _Samples(samples, len(samples), place * self.batch_size, seed, self._collate)
        if held:
            yield held

    def close(self) -> None:
        self._workers.stop()


class ReadyBatches(Source):
    """A DataLoader that cannot be taken apart."""

    counts_batches = True

    def __init__(self, loader: DataLoader[Any], workers: Workers, seed: int, device: torch.device) -> None:
        self._device = device
        self.batch_size = loader.batch_size
        self.length = self.batch_count = _length(loader)
        self._loader = loader
        self._workers = workers
        self._seed = seed

    def epoch(self, number: int) -> Iterator[Batch]:
        for part in (self._loader.dataset, self._loader.sampler, self._loader.batch_sampler):
            _tell_epoch(part, number)
        seed, first = derive(self._seed, Use.LOADING, number), 0
        alone = self._loader
        if self._loader.num_workers:
            alone = copy.copy(self._loader)
            alone.num_workers = alone.timeout = 0
        from_workers = _seeded(self._workers.watch(self._loader), seed)
        for place, data in enumerate(_carrying_on(self._workers, from_workers, _seeded(alone, seed))):
            can_be_cut = structure.has_rows_of_samples(data, self.batch_size)
            size = structure.row_count(data) or 1 if can_be_cut else self._guess_size(data, first)
            yield _Ready(data, size, first, derive(seed, Use.FORWARD, place), self._device, can_be_cut)
            first += size

    def _guess_size(self, data: Any, first: int) -> int:
        """For a batch with no plain rows: what the loader says, or else the dimension that could count samples."""
        if self.batch_size and (samples := _length(self._loader.dataset)):
            return max(min(self.batch_size, samples - first), 1)
        shape = next((tensor.shape[:2] for _, tensor in structure.tensors(data) if tensor.ndim), ())
        return next((size for size in shape if 0 < size <= (self.batch_size or size)), self.batch_size or 1)

    def close(self) -> None:
        self._workers.stop()


@dataclass
class _Samples(Batch):
    samples: list[Any]
    size: int
    first: int
    seed: int
    collate: Collate

    def load(self, cut: Cut) -> Iterator[Piece]:
        for part in cut.slices(self.size):
            reseed(derive(self.seed, Use.LOADING, part.start))
            places = range(self.first + part.start, self.first + part.stop)
            yield Piece(self.collate(self.samples[part]), len(places), places)


@dataclass
class _Ready(Batch):
    data: Any
    size: int
    first: int
    seed: int
    device: torch.device
    can_be_cut: bool

    def load(self, cut: Cut) -> Iterator[Piece]:
        parts = cut.slices(self.size) if self.can_be_cut else [slice(0, self.size)]
        for part in parts:
            places = range(self.first + part.start, self.first + part.stop)
            yield Piece(
                structure.mapped(self.data, partial(self._part_of, part)) if self.can_be_cut else self.data,
                len(places),
                places,
            )

    def _part_of(self, part: slice, leaf: Any) -> Any:
        """A copy, unless the move will make one: the loss may change it in place, and then have to be redone."""
        if isinstance(leaf, torch.Tensor):
            return leaf[part].clone() if leaf.device == self.device else leaf[part]
        return None if leaf is None else leaf[part]


class _Groups(IterableDataset[list[Any]]):
    """The samples of each batch of one epoch."""

    def __init__(self, data: Iterable[Any], size: int, seed: int) -> None:
        self._data, self._size, self.seed = data, size, seed

    def __iter__(self) -> Iterator[list[Any]]:
        return _seeded(self._unseeded(), self.seed)

    def _unseeded(self) -> Iterator[list[Any]]:
        samples = iter(self._data)
        while group := list(islice(samples, self._size)):
            yield group


def _seeded(items: Iterable[Any], seed: int) -> Iterator[Any]:
    """Makes the draws for each item independent of whatever has run since the one before."""
    reseed(seed)
    remaining = iter(items)
    for place in count(1):
        if (item := next(remaining, _END)) is _END:
            return
        yield item
        reseed(derive(seed, Use.LOADING, place))


def _carrying_on(workers: Workers, from_workers: Iterable[Any], from_here: Iterable[Any]) -> Iterator[Any]:
    """If the workers fail, read the stream again in this process, and pass over what they had delivered."""
    delivered = 0
    if workers.count:
        for item in from_workers:
            yield item
            delivered += 1
    if not workers.count:
        yield from islice(from_here, delivered, None)


def _tell_epoch(part: object, number: int) -> None:
    if set_epoch := getattr(part, "set_epoch", None):
        set_epoch(number)


def _length(data: object) -> int | None:
    try:
        return len(data) or None if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader has the method even if its data has no length
        return None
