"""Cuts a data set into windows of one update each, and windows into batches on the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from sweepd.errors import InputError
from sweepd.training.devices import to_device

Collate = Callable[[list[Any]], Any]


class Batches:
    def __init__(
        self,
        data: Any,
        batch_size: int,
        device: torch.device,
        collate: Collate | None,
        *,
        name: str = "data",
        no_lone_sample: bool = False,
    ) -> None:
        self._data = _as_dataset(tuple(data) if _is_list_of_columns(data) and not collate else data, name)
        self._batch_size = batch_size
        self._device = device
        self._collate = collate
        self._no_lone_sample = no_lone_sample

    def __len__(self) -> int:
        """The number of samples."""
        return len(self._data)

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        return self.cut(range(len(self)))

    def window_count(self, size: int) -> int:
        return len(self._starts(len(self), size))

    def windows(self, size: int, order: torch.Generator | None) -> Iterator[Sequence[int]]:
        """One epoch. The order does not depend on `size`, so all trials see the data alike."""
        indices = torch.arange(len(self)) if order is None else torch.randperm(len(self), generator=order)
        for start, end in pairwise([*self._starts(len(self), size), len(self)]):
            yield indices[start:end].tolist()

    def cut(self, indices: Sequence[int]) -> Iterator[tuple[Any, int]]:
        """Each batch and its number of samples; only one is on the device at a time."""
        for start, end in pairwise([*self._starts(len(indices), self._batch_size), len(indices)]):
            yield to_device(self._gather(list(indices[start:end])), self._device), end - start

    def _starts(self, count: int, size: int) -> range:
        """A last sample that would be alone, which BatchNorm1d refuses, can join the piece before it."""
        joins = self._no_lone_sample and count > size and count % size == 1
        return range(0, count - joins, size)

    def _gather(self, indices: list[int]) -> Any:
        if self._collate is None and type(self._data) is TensorDataset:  # the same batch, without the loop
            rows = torch.tensor(indices)
            return [tensor[rows] for tensor in self._data.tensors]
        fetch_many = getattr(self._data, "__getitems__", None)
        samples = fetch_many(indices) if fetch_many else [self._data[index] for index in indices]
        return (self._collate or default_collate)(samples)


def _is_list_of_columns(data: Any) -> bool:
    """`[x, y]` could be two samples, unless their shapes differ and only their lengths agree."""
    if not (isinstance(data, list) and all(getattr(item, "ndim", 0) for item in data)):
        return False
    return len({len(item) for item in data}) == 1 and len({item.shape for item in data}) > 1


def _as_dataset(data: Any, name: str) -> Any:
    if isinstance(data, DataLoader):
        raise InputError(f"`{name}` is a DataLoader, but `fit` makes its own batches; pass `loader.dataset`.")
    if isinstance(data, IterableDataset | Mapping | str) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise InputError(
            f"`{name}` must be a data set with a length and an index, or a tuple of tensors, not {type(data).__name__}."
        )
    if isinstance(data, tuple) and data and all(getattr(column, "ndim", 0) for column in data):
        lengths = [len(column) for column in data]
        if len(set(lengths)) > 1:
            raise InputError(f"The tensors in `{name}` need a row for each sample, but their lengths are {lengths}.")
        data = TensorDataset(*map(torch.as_tensor, data))
    if len(data) == 0:
        raise InputError(f"`{name}` has no samples; check how it was loaded or split.")
    return data
