"""Tries a stack of copies of one trial, to see that it computes what the trial does, and which size is fastest."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator

import torch

from sweepd.memory import shortage_in
from sweepd.text import shortened
from sweepd.training.data.structure import tensors
from sweepd.training.devices import pending_error
from sweepd.training.fusion.agreement import check_agreement
from sweepd.training.fusion.member import Member, signature
from sweepd.training.fusion.stack import Batches, Stack
from sweepd.training.fusion.tracing import CannotFuse, Trace, keeping_buffers, score, trainable
from sweepd.training.fusion.updates import has_kernel

# These are guesses.
FIRST_SIZE = 4
MIN_GAIN = 1.15  # over training singly
MIN_GROWTH = 1.05  # in speed, for a stack of twice the size to be worth it
MIN_SAVED_SECONDS = 0.03  # for each member, which is about what joining a group costs it
BOOKKEEPING_SECONDS = 20e-6  # for each member and step
MEMORY_SHARE = 0.5  # of what is free
COPIES_OF_WEIGHTS = 6  # the stack's weights, gradients and moments, twice while it is rebuilt
TIMED_STEPS = 3


class NoRoom(CannotFuse):
    pass


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """The same code has just run alone, so an error here is one of `vmap`. It may also be a lack of memory."""
    try:
        yield
    except CannotFuse:
        raise
    except Exception as error:
        if shortage_in(error):
            raise NoRoom("several copies of it do not fit in memory") from None
        text = str(error).partition("\n")[0].partition(" We don't support")[0].rstrip(".")
        is_read = any(sign in text for sign in (".item()", "data-dependent", "dynamic shape", "doesn't have storage"))
        finding = (
            "its loss reads a tensor's values, as `.item()` or an `if` does, which"
            if is_read
            else "its loss is one that"
        )
        raise CannotFuse(f"{finding} `torch.vmap` cannot run ({shortened(text, 200)})") from None


def examine(member: Member) -> dict[str, object]:
    """Checks a group's first member, and returns its `describe`."""
    # This comes before any other extra call of the loss, since code that reads its values may also record them.
    stack = Stack([member.trainer] * 2, [True] * len(trainable(member.trainer.model)))
    allows_any_layout = stack.check_control_flow(_batches(member, Trace(), 2))
    description = member.describe()
    member.trace.allows_any_layout = allows_any_layout
    stack = Stack([member.trainer] * 2, member.trace.reached)
    check_agreement(stack, _batches(member, member.trace, 2), {1: (member, member.batch.data)})
    return description


def most_that_fit(member: Member, host_bytes: float, setup_bytes: float) -> int:
    """`host_bytes` are free, and the trial took `setup_bytes` of the host's memory before it began to train."""
    stacked = member.trace.bytes + COPIES_OF_WEIGHTS * sum(each.nbytes for each in member.trainer.model.parameters())
    if member.device.type != "cuda":
        return int(MEMORY_SHARE * host_bytes / (stacked + setup_bytes)) + 1
    on_gpu = torch.cuda.mem_get_info(member.device)[0] / (stacked + torch.cuda.memory_allocated(member.device))
    return int(MEMORY_SHARE * min(on_gpu, host_bytes / max(setup_bytes, 1))) + 1


def fastest_size(member: Member, most: int) -> int:
    """Doubles the stack for as long as each member's step gets faster."""
    trainer, alone = member.trainer, member.step_seconds
    steps_left = (trainer.steps.total or math.inf) - member.last.number
    if steps_left * alone < 2 * MIN_SAVED_SECONDS:
        raise CannotFuse("its training is too short to gain")
    others = _seconds_of_each_member(member)
    size, best, seconds = min(FIRST_SIZE, most), 1, math.inf
    while size > best:
        try:
            found = _step_seconds(member, size) / size + others
        except Exception as error:
            if best == 1 or not shortage_in(error):
                raise
            best //= 2  # to leave a margin
            break
        if found * MIN_GROWTH > seconds:
            break
        best, seconds, size = size, found, min(2 * size, most)
        if seconds > 2 * alone:
            break
    if alone < MIN_GAIN * seconds or steps_left * (alone - seconds) < MIN_SAVED_SECONDS + member.watching_seconds:
        times = f"{alone * 1e3:.2g} ms alone, and {seconds * 1e3:.2g} ms for each of {best} fused trials"
        raise CannotFuse(f"fusing would not make it much faster: a step took {times}")
    return best


def _batches(member: Member, trace: Trace, size: int) -> Batches:
    data = member.batch.data
    signature(data)
    return Batches(data, [each.clone() for _, each in tensors(data)], True, member.batch.size, trace, [0] * size)


def _step_seconds(member: Member, size: int) -> float:
    stack, batches = Stack([member.trainer] * size, member.trace.reached), _batches(member, member.trace, size)
    copied, owned = copy.deepcopy((member.trainer.updater.optimizer, [*member.trainer.model.parameters()]))
    rows = range(size if has_kernel(member.trainer.updater.optimizer) else 0)
    updates = [stack.row_update(row, copied, owned) for row in rows]

    def step() -> None:
        found = stack.backward([batches] * len(member.last.batches))
        stack.clip(found, found.norm)
        for update, skip in zip(updates, stack.skips, strict=False):
            update.step_unless(skip)
        stack.end_step(found)

    return _least_seconds(step, member, TIMED_STEPS if size > FIRST_SIZE else 2)


def _seconds_of_each_member(member: Member) -> float:
    """What a stack cannot share: the logging, data that is not shared, and an optimizer that it has no kernel for."""
    trainer, batches, batch = member.trainer, member.last.batches, member.batch
    loading = _least_seconds(lambda: [*map(member.load, batches)], member, 2)
    own = BOOKKEEPING_SECONDS + (0 if member.data[0].contents else loading)
    if has_kernel(trainer.updater.optimizer):
        return own

    def passes() -> None:
        loss = score(trainer, batch.data, batch.size)["loss"][0]
        torch.autograd.grad(loss, trainable(trainer.model), allow_unused=True)

    with keeping_buffers(trainer.model):
        return own + max(member.step_seconds - loading - len(batches) * _least_seconds(passes, member, 2), 0)


def _least_seconds(work: Callable[[], object], member: Member, times: int) -> float:
    seconds = math.inf
    for _ in range(times):
        began = time.perf_counter()
        work()
        pending_error(member.device)
        seconds = min(seconds, time.perf_counter() - began)
        member.trainer.context.heartbeat()
    return seconds
