"""Reads loss curves for what a person would see in them. Each test is set against the curve's own noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEAST_UPDATES = 40
BLOCKS = 30
SIGNIFICANT = 3  # standard errors
LEAST_FALL = 0.05  # relative, as are the next four
LEAST_VALIDATION_FALL = 0.02
HIDDEN_FALL = 0.15  # the most that noise may hide, for a loss to be called flat
LEAST_SWING = 0.1
LEAST_OVERFIT = 0.2
LEAST_SWINGS = 3


class Stall(NamedTuple):
    first: float
    last: float


class Swings(NamedTuple):
    times: int
    typical: float


class Overfit(NamedTuple):
    best_update: int
    best: float
    last: float


def stall(losses: Sequence[float], val_losses: Sequence[float]) -> Stall | None:
    """No opening stretch of the training, however short, is clearly worse than its last quarter."""
    if len(losses) < LEAST_UPDATES or (
        val_losses and val_losses[0] - min(val_losses) > LEAST_VALIDATION_FALL * abs(val_losses[0])
    ):
        return None
    curve, quarter = np.asarray(losses), len(losses) // 4
    tail = curve[-quarter:]
    last, noise = float(tail.mean()), float(tail.std())
    for length in (*(2**power for power in range(quarter.bit_length())), quarter):
        error = noise * math.sqrt(1 / length + 1 / quarter)
        if curve[:length].mean() - last > max(SIGNIFICANT * error, LEAST_FALL * abs(last)):
            return None
    first = float(curve[:quarter].mean())
    return Stall(first, last) if first - last + error < HIDDEN_FALL * abs(last) else None


def swings(curve: Sequence[float], scale: float, errors: Sequence[float] | None = None) -> Swings | None:
    """Large rises that keep coming, and keep being undone, after the first quarter."""
    start = len(curve) // 4
    values = np.asarray(curve[start:])
    moves = np.diff(values)
    least = LEAST_SWING * np.maximum(scale, np.abs(values[:-1]))
    if errors is not None:
        least = np.maximum(least, SIGNIFICANT * np.hypot(errors[start:-1], errors[start + 1 :]))
    rises, falls = moves[moves > least], moves[moves < -least]
    is_swinging = min(len(rises), len(falls)) >= max(LEAST_SWINGS, len(moves) / 10)
    return Swings(len(rises), float(np.median(rises))) if is_swinging else None


def swings_between_stretches(losses: Sequence[float], scale: float) -> Swings | None:
    """For shuffled batches, where the means of two stretches differ by little more than the batches' noise."""
    if len(losses) < 4 * BLOCKS:
        return None
    blocks = np.array_split(np.asarray(losses), BLOCKS)
    noise = float(np.median([np.diff(block).std() / math.sqrt(2) for block in blocks]))
    errors = [max(noise, float(np.diff(block).std()) / math.sqrt(2)) / math.sqrt(len(block)) for block in blocks]
    return swings([float(block.mean()) for block in blocks], scale, errors)


def overfit(train: Sequence[tuple[int, float]], validation: Sequence[tuple[int, float]]) -> Overfit | None:
    """The validation loss has left its best for good, while the training loss went on falling."""
    values = [value for _, value in validation]
    if len(values) < 4 or not all(map(math.isfinite, values)):
        return None
    place = values.index(min(values))
    best_update, best = validation[place]
    since = [value for update, value in train if update >= best_update]
    margin = max(LEAST_OVERFIT * abs(best), LEAST_VALIDATION_FALL * abs(values[0]))
    has_risen = min(values[-max(2, (len(values) - place) // 3) :]) > best + margin
    has_fallen = len(since) > 1 and since[-1] < since[0]
    return Overfit(best_update, best, values[-1]) if has_risen and has_fallen else None
