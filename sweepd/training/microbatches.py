"""Splits batches into micro-batches after an out-of-memory error. Gradient accumulation keeps the result the same.

Memory may come free again, as when another process on the GPU ends, so whole batches are retried now and then.
"""

import gc
import math
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from sweepd.context import TrialContext
from sweepd.findings import Split
from sweepd.memory import Circumstances, MemoryLog, Shortage, diagnose_shortage, shortage_in
from sweepd.text import counted
from sweepd.training.config import FitConfig
from sweepd.training.data.batch import UNSPLIT, LazyBatch, MicroBatch, SizeLimits, as_list
from sweepd.training.data.structure import tensors, to_device
from sweepd.training.devices import pending_error
from sweepd.training.history import Recorder
from sweepd.training.model_setup import couples_samples, needs_two_samples
from sweepd.training.randomness import Use, derive, reseed

# These are guesses.
LONG_BATCH = 1.5  # times the usual size of a sample
RARELY = 10  # steps between long batches; if they come more often, the smaller micro-batches stay
USUAL_SHAPES = 8  # how many recent shapes define the usual one
MICRO_BATCHES_BETWEEN_TRIES = 256  # a failed try of whole batches costs a few passes and a garbage collection
_NO_LIMIT = 2**62

Result = TypeVar("Result")
MicroBatches = Iterator[tuple[Any, MicroBatch]]  # each one's data on the device, and the micro-batch as it was loaded

_SMALLER_MODEL = "try a smaller model or shorter samples, mixed precision, or activation checkpointing"
_READY_MADE = "make the DataLoader's batches smaller or pass its data set, since these cannot safely be sliced"
_FORBIDDEN = "lower `batch_size` and raise `accumulation_steps`, or drop `split_on_oom=False`"
_COUPLED = "lower `batch_size`, or pass `split_on_oom=True`, although BatchNorm then gives another result"


class _Load(NamedTuple):
    """How much memory a micro-batch asks for."""

    samples: int = 0
    elements: int = 0  # of each sample

    @classmethod
    def of(cls, micro_batch: MicroBatch) -> "_Load":
        return cls(micro_batch.size, sum(tensor.numel() for _, tensor in tensors(micro_batch.data)) // micro_batch.size)

    def covering(self, other: "_Load") -> "_Load":
        return _Load(*map(max, self, other))


class _Failure(NamedTuple):
    load: _Load
    was_long: bool
    was_crowded: bool  # by other processes on the GPU


class MicroBatcher:
    """Hands batches to the model, and retries in smaller micro-batches when memory runs out."""

    def __init__(
        self, activity: str, device: torch.device, memory: MemoryLog, heartbeat: Callable[[], None], advice: str | None
    ) -> None:
        """If batches must not be split, `advice` says what the user can do instead."""
        self.limits = UNSPLIT
        self.on_split: Callable[[int | None, int], None] = lambda fitted, whole: None
        self.on_crowding: Callable[[int, int], None] = lambda fitted, whole: None
        self.has_neighbours: Callable[[], bool] = bool  # if so, the trial runs again alone before any batch is split
        self._smallest: int | None = None  # the smallest size that was needed, unless other processes caused that
        self._announced: int | None = None
        self._too_large = _Load()  # if this much ever fits, `_smallest` is withdrawn
        self._activity = activity
        self._device = device
        self._memory = memory
        self._heartbeat = heartbeat
        self._advice = advice
        self._batch: LazyBatch | None = None
        self._current: MicroBatch | None = None
        self._usual: deque[tuple[float, tuple[int, ...]]] = deque(maxlen=USUAL_SHAPES)
        self._runs = 0
        self._last_shortage = -RARELY

    def run(
        self, batches: Sequence[LazyBatch], work: Callable[[MicroBatches], Result], undo: Callable[[], None]
    ) -> Result:
        """Calls `work` on the micro-batches. After an out-of-memory error it calls `undo`, and tries smaller ones."""
        self._runs += 1
        limits, failure = self.limits._replace(most=None) if self._is_time_to_try(batches) else self.limits, None
        while True:
            try:
                result = work(self._micro_batches(batches, limits, from_workers=True))
                break
            except Exception as error:
                if not (shortage := shortage_in(error)) or pending_error(self._device):
                    raise
                traceback.clear_frames(error.__traceback__)  # the frames hold the activations
                undo()
                size = self._current_size(limits)
                if obstacle := self._obstacle(size):
                    diagnosis = diagnose_shortage(shortage, self._memory, self._circumstances(size, obstacle))
                    raise diagnosis.as_error("oom") from error
                failure = self._failure(shortage, size, failure)
            gc.collect()
            torch.cuda.empty_cache()
            has_fitted = self.limits.most if self.limits.most and self.limits.most < size else 0
            limits = limits._replace(most=max(_smaller(size), limits.least, has_fitted))
        self._remember(limits, failure)
        return result

    @property
    def latest(self) -> MicroBatch | None:
        return self._current

    def announce(self) -> None:
        """Reports any change in the smallest micro-batch size. Ranks must first agree on it."""
        if self._smallest != self._announced:
            self._announced = self._smallest
            self.on_split(self._smallest, self._batch.size if self._batch else self._smallest or 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "most": self.limits.most,
            "finest": self._smallest,
            "too_large": tuple(self._too_large),
            "usual": list(self._usual),
            "runs": self._runs,
            "last_shortage": self._last_shortage,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.limits = self.limits._replace(most=state.get("most"))
        self._smallest = self._announced = state.get("finest")
        # An older checkpoint lacks `too_large`. A split that it did not keep was for a long batch, of unknown length.
        unknown = (self._smallest + 1, 0 if self.limits.most else _NO_LIMIT) if self._smallest else ()
        self._too_large = _Load(*state.get("too_large", unknown))
        self._usual.extend(state.get("usual", ()))
        self._runs, self._last_shortage = state.get("runs", 0), state.get("last_shortage", -RARELY)

    def needs(self) -> list[int]:
        """Encodes how finely this rank has to split, such that the ranks' maximum suits them all."""
        return [-(self.limits.most or _NO_LIMIT), -(self._smallest or _NO_LIMIT), *self._too_large]

    def adopt(self, needs: Sequence[int]) -> None:
        """Takes the maximum of the ranks' `needs`. Their GPUs are alike, so this spares the others the same error."""
        most, self._smallest = (None if size == -_NO_LIMIT else -size for size in needs[:2])
        self.limits, self._too_large = self.limits._replace(most=most), _Load(*needs[2:])

    def again(self, batches: Sequence[LazyBatch]) -> MicroBatches:
        """Yields the same micro-batches with the same random numbers, unless the split has changed since."""
        most = min(filter(None, [self.limits.most, self._smallest]), default=None)
        return self._micro_batches(batches, self.limits._replace(most=most), from_workers=False)

    def _micro_batches(self, batches: Sequence[LazyBatch], limits: SizeLimits, *, from_workers: bool) -> MicroBatches:
        for batch in batches:
            self._batch, self._current = batch, None
            for place, micro_batch in enumerate(batch.fetch(limits) if from_workers else batch.load(limits)):
                self._current = micro_batch
                self._heartbeat()
                if batch.loading_draws or (place == 0 and batch is batches[0]):
                    reseed(derive(batch.seed, Use.FORWARD, place), self._device)
                yield to_device(micro_batch.data, self._device), micro_batch

    def _is_time_to_try(self, batches: Sequence[LazyBatch]) -> bool:
        """Says whether to try whole batches again: often at first, and the more often the finer the split.

        The tries come at multiples of a power of two, so that those of all ranks coincide.
        """
        if not self.limits.most or (size := max((batch.size for batch in batches), default=0)) <= self.limits.most:
            return False
        gap = min(self._runs // 2, MICRO_BATCHES_BETWEEN_TRIES * self.limits.most // size)
        return self._runs % (1 << max(gap.bit_length() - 1, 1)) == 0

    def _failure(self, shortage: Shortage, size: int, earlier: _Failure | None) -> _Failure:
        load = _Load.of(self._current) if self._current else _Load(size)
        was_long = self._usual_shape() is not None
        if earlier:
            return earlier._replace(load=load, was_long=earlier.was_long or was_long)
        was_crowded = shortage.memory == "GPU" and diagnose_shortage(shortage, self._memory).cause == "other_process"
        return _Failure(load, was_long, was_crowded)

    def _remember(self, limits: SizeLimits, failure: _Failure | None) -> None:
        """Keeps a split that worked, unless one long batch needed it. Withdraws a split that is not needed any more."""
        fitted = self._smallest and self._current and _Load.of(self._current)
        if fitted and fitted.covering(self._too_large) == fitted:
            self._smallest, self._too_large = None, _Load()
        if not (failure and limits.most):
            self.limits = limits
            if self._current and (self._runs < USUAL_SHAPES or self._runs % USUAL_SHAPES == 0):
                shape = _largest_shape(self._current)
                self._usual.append((math.prod(shape) / self._current.size, shape))
            return
        if not failure.was_crowded:
            self._smallest = min(limits.most, self._smallest or _NO_LIMIT)
            self._too_large = self._too_large.covering(failure.load)
        elif limits.most < (self.limits.most or _NO_LIMIT):
            self.on_crowding(limits.most, self._batch.size if self._batch else limits.most)
        if not failure.was_long or self._runs - self._last_shortage < RARELY:
            self.limits = limits
        self._last_shortage = self._runs

    def _current_size(self, limits: SizeLimits) -> int:
        if self._current:
            return self._current.size
        return max(part.stop - part.start for part in limits.slices(self._batch.size)) if self._batch else 1

    def _obstacle(self, size: int) -> str | None:
        """Returns advice for the user if a micro-batch of `size` cannot be split further."""
        if size < 2 * self.limits.least:
            return _SMALLER_MODEL
        if self.has_neighbours():
            return "run it alone on its device"
        return self._advice or (None if self._batch and self._batch.can_split else _READY_MADE)

    def _usual_shape(self) -> tuple[int, ...] | None:
        """Returns the usual shape, but only if the current micro-batch is much longer."""
        if not (self._current and self._usual):
            return None
        per_sample, usual = median_low(self._usual)
        size = math.prod(_largest_shape(self._current))
        return usual if size / self._current.size >= LONG_BATCH * per_sample > 0 else None

    def _circumstances(self, size: int, advice: str) -> Circumstances:
        samples = None if self._current is None else self._current.samples
        return Circumstances(
            where=f"in {self._activity}, on a batch of {counted(size, 'sample')}",
            advice=advice,
            shape=_largest_shape(self._current) if self._current else None,
            usual_shape=self._usual_shape(),
            evidence={"during": self._activity, "samples": None if samples is None else as_list(samples)},
        )


def make_batchers(
    model: nn.Module,
    config: FitConfig,
    batch_size: int | None,
    device: torch.device,
    memory: MemoryLog,
    recorder: Recorder,
    context: TrialContext,
) -> tuple[MicroBatcher, MicroBatcher]:
    """Makes one batcher for training and one for validation, so that each finds the size that fits it."""

    def advice(*, training: bool) -> str | None:
        if config.split_on_oom is None:
            return _COUPLED if couples_samples(model, training=training) else None
        return None if config.split_on_oom else _FORBIDDEN

    def note_split(fitted: int | None, current_size: int) -> None:
        whole = batch_size or current_size
        if fitted is None:
            recorder.withdraw_split(Split(batch_size=whole, accumulation_steps=config.accumulation_steps))
            recorder.note("split", f"Batches of {whole} were split for a while, but the shortage of memory passed.")
            return
        effective = whole * config.accumulation_steps
        size = _largest_divisor(effective, fitted)
        split = Split(batch_size=size, accumulation_steps=effective // size)
        recorder.set_split(split)
        recorder.note(
            "split",
            f"Batches of {whole} did not fit in memory, so they were split; to train so from the start, "
            f"use `batch_size` {size} with `accumulation_steps` {split.accumulation_steps}.",
            **split.model_dump(),
        )

    def note_crowding(fitted: int, current_size: int) -> None:
        recorder.note(
            "shared_gpu",
            f"Other processes held much of the GPU's memory, so batches of {batch_size or current_size} were split "
            f"into micro-batches of {fitted} meanwhile, which is slower; use fewer `--slots`, or another GPU.",
            micro_batch_size=fitted,
        )

    training = MicroBatcher("training", device, memory, context.heartbeat, advice(training=True))
    training.has_neighbours = lambda: context.has_neighbours
    training.limits = SizeLimits(least=2 if needs_two_samples(model) else 1)
    training.on_split, training.on_crowding = note_split, note_crowding
    return training, MicroBatcher("validation", device, memory, context.heartbeat, advice(training=False))


def _largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(min(number, at_most), 0, -1) if number % divisor == 0)


def _smaller(size: int) -> int:
    """Returns about half of `size`: a divisor if one is near, so that the split can be written as hyperparameters."""
    half = -(-size // 2)
    divisor = _largest_divisor(size, half)
    return divisor if 3 * divisor >= half else half


def _largest_shape(micro_batch: MicroBatch) -> tuple[int, ...]:
    shapes = (tuple(tensor.shape) for _, tensor in tensors(micro_batch.data) if not tensor.is_nested)
    return max(shapes, key=math.prod, default=())
