"""Runs a batch through a stack and through its members alone, to catch code that `vmap` runs differently."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sweepd.training.fusion.member import Member
from sweepd.training.fusion.overrides import WithoutDropout
from sweepd.training.fusion.stack import Batches, Stack
from sweepd.training.fusion.tracing import CannotFuse, cloned, keeping_buffers, score
from sweepd.training.randomness import reseed

# The relative error that rounding can explain. A GPU may multiply float32 matrices as TF32.
HALF_TOLERANCE, TF32_TOLERANCE, TOLERANCES = 0.1, 0.02, {torch.float32: 2e-3, torch.float64: 1e-9}

Results = dict[str, list[Any]]


def check_agreement(stack: Stack, batches: Batches, members: Mapping[int, tuple[Member, Any]]) -> None:
    """`members` has the rows to compare, each with its own batch. Sets `draws_as_alone`, or raises `CannotFuse`."""
    if not (part := _difference(stack, batches, members, drops=True)):
        return
    if (batches.trace.draws or batches.trace.dropout_inputs) and not _difference(stack, batches, members, drops=False):
        for member, _ in members.values():
            member.draws_as_alone = False
        return
    raise CannotFuse(f"`torch.vmap` gives it another {part} than it has alone")


def _difference(
    stack: Stack, batches: Batches, members: Mapping[int, tuple[Member, Any]], *, drops: bool
) -> str | None:
    assert batches.seeds
    mode, first = contextlib.nullcontext() if drops else WithoutDropout(), next(iter(members.values()))[0]
    first.enter()
    with mode:
        fused = _in_stack(stack, batches._replace(tensors=[it.clone() for it in batches.tensors], drops=drops), members)
    tolerance = TOLERANCES[stack.weights.dtype]
    tolerance = TF32_TOLERANCE if first.device.type == "cuda" and stack.weights.dtype == torch.float32 else tolerance
    tolerance = HALF_TOLERANCE if first.trainer.loss_fn.precision.is_half else tolerance
    for row, (member, data) in members.items():
        member.enter()
        reseed(batches.seeds[row], member.device)
        with mode:
            alone = _alone(member, data, batches.samples, stack.trained)
        if part := next((name for name in alone if not _are_close(fused[row][name], alone[name], tolerance)), None):
            return part
    return None


def _in_stack(stack: Stack, batches: Batches, rows: Mapping[int, object]) -> dict[int, Results]:
    stack.save_buffers()
    try:
        if not torch.is_grad_enabled():
            scores = stack.score(batches).items()
            return {row: {f"`{name}`": [_row(it, row) for it in pair] for name, pair in scores} for row in rows}
        loss = stack.accumulate([batches]).loss
        found = {row: {"gradient": stack.gradients_of(row), "buffer": stack.buffers_of(row)} for row in rows}
        return {row: {"loss": [loss[row]], **parts} for row, parts in found.items()}
    finally:
        stack.restore_buffers()


def _alone(member: Member, data: Any, samples: int, trained: Sequence[int]) -> Results:
    model, scaler = member.trainer.model, member.trainer.loss_fn.precision.scaler
    with keeping_buffers(model):
        scores = score(member.trainer, cloned(data), samples)
        if not torch.is_grad_enabled():
            return {f"`{name}`": [*pair] for name, pair in scores.items()}
        loss, parameters = scores["loss"][0], [*model.parameters()]
        gradients = torch.autograd.grad(loss * scaler.scale if scaler else loss, [parameters[at] for at in trained])
        return {"loss": [loss], "gradient": [*gradients], "buffer": [each.clone() for each in model.buffers()]}


def _row(value: Any, row: int) -> Any:
    return value if isinstance(value, float) else value[row]


def _are_close(found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> bool:
    """What is not finite is left out, since the step would be skipped. A tensor of mere rounding errors is excused."""
    pairs = (
        [torch.as_tensor(it).detach().flatten().cpu().double() for it in pair]
        for pair in zip(found, expected, strict=True)
    )
    norms = [[it[(ours + own).isfinite()].norm().item() for it in (ours - own, own)] for ours, own in pairs]
    floor = 0.01 * max((size for _, size in norms), default=0) + tolerance
    return all(error <= tolerance * (size + floor) for error, size in norms)
