"""Tells a leak from a model that is too big, from one long batch, from someone else's memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sweepd.findings import Diagnosis
from sweepd.memory.card import read_card
from sweepd.memory.graphs import live_graphs
from sweepd.memory.log import MIB, MemoryLog
from sweepd.memory.shortage import Shortage
from sweepd.text import counted, in_words

LEAST_LEAKED_GRAPHS = 8
CROWDED_SHARE = 0.2  # of the card
SETTLED_STEPS = 10


@dataclass(frozen=True)
class Circumstances:
    """What `fit` knows of the moment that memory ran out. Of someone's own loop, none of this is known."""

    where: str
    advice: str
    shape: tuple[int, ...] | None = None
    usual_shape: tuple[int, ...] | None = None  # given only if the batch was much larger than usual
    evidence: Mapping[str, Any] = field(default_factory=dict)


def diagnose_shortage(shortage: Shortage, log: MemoryLog, known: Circumstances | None = None) -> Diagnosis:
    if shortage.memory == "GPU" and (card := read_card(log.device)):
        shortage = replace(shortage, capacity=card.capacity, held_by_others=card.held_by_others)
    found = _leak(shortage, log) or _crowding(shortage) or _long_batch(log, known) or _too_big(known)
    request = f" when asking for {in_words(shortage.requested)}" if shortage.requested else ""
    evidence = {
        "memory": shortage.memory,
        "steps": log.steps,
        "requested_mib": _in_mib(shortage.requested),
        "card_mib": _in_mib(shortage.capacity),
        "others_mib": _in_mib(shortage.held_by_others),
        **({"shape": known.shape, "usual_shape": known.usual_shape, **known.evidence} if known else {}),
        **found.evidence,
    }
    return replace(found, finding=f"Ran out of {shortage.memory} memory{request}{found.finding}", evidence=evidence)


def _leak(shortage: Shortage, log: MemoryLog) -> Diagnosis | None:
    growth, graphs = log.steady_growth(on_gpu=shortage.memory == "GPU"), live_graphs()
    keeps_graphs = graphs >= LEAST_LEAKED_GRAPHS
    if not (growth or keeps_graphs):
        return None
    rate = growth.total / growth.steps if growth else None
    signs = [
        *([f"memory grew by {in_words(rate)} a step over {counted(growth.steps, 'step')}"] if growth and rate else []),
        *([f"{graphs:,} autograd graphs are still alive"] if keeps_graphs else []),
    ]
    advice = (
        "keep `loss.item()` or `.detach()` instead of the tensor, and validate under `torch.no_grad()`"
        if keeps_graphs
        else "look for a list or a cache that gains a tensor at each step"
    )
    evidence = {"mib_per_step": _in_mib(rate), "live_graphs": graphs}
    return Diagnosis("leak", f", through a leak: {', and '.join(signs)}", advice, evidence)


def _crowding(shortage: Shortage) -> Diagnosis | None:
    others, capacity = shortage.held_by_others, shortage.capacity
    if not (others and capacity and others >= CROWDED_SHARE * capacity) or (shortage.requested or 0) > capacity:
        return None
    return Diagnosis(
        "other_process",
        f", while other processes held {in_words(others)} of the card's {in_words(capacity)}",
        "see who they are with `nvidia-smi`, or use another GPU",
    )


def _long_batch(log: MemoryLog, known: Circumstances | None) -> Diagnosis | None:
    if known and known.shape and known.usual_shape:
        finding = f" {known.where}, whose shape {list(known.shape)} is longer than the usual {list(known.usual_shape)}"
        return Diagnosis("long_batch", finding, "truncate or drop the longest samples")
    if not known and log.steps >= SETTLED_STEPS:
        finding = f" after {log.steps:,} steps with no leak, so one step needed more than the others"
        return Diagnosis("long_batch", finding, "look for an unusually long batch, or a larger one in validation")
    return None


def _too_big(known: Circumstances | None) -> Diagnosis:
    if known:
        return Diagnosis("too_big", f" {known.where}", known.advice)
    return Diagnosis(
        "too_big",
        " in its first steps, so the training is too big",
        "try a smaller batch size with more accumulation steps, or a smaller model",
    )


def _in_mib(size: float | None) -> float | None:
    return None if size is None else round(size / MIB, 3)
