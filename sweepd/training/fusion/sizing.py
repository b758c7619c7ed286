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
from sweepd.training.fusion.member import Member, signature
from sweepd.training.fusion.stack import Batches, Stack
from sweepd.training.fusion.tracing import CannotFuse, Trace, keeping_buffers, score, trainable
from sweepd.training.fusion.updates import has_kernel
from sweepd.training.randomness import reseed
from sweepd.training.validation import in_eval_mode

# How far a stack's loss, gradients and buffers may be from the trial's own, by the bytes of the least precise type.
TOLERANCES = {2: 0.1, 4: 2e-3, 8: 1e-9}

# These are guesses, but for the seconds, which were measured with benchmarks/fusion.py.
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
    allows_any_layout = stack.check_control_flow(_batches(member, Trace()))
    description = member.describe()
    member.trace.allows_any_layout = allows_any_layout
    _check_results(member)
    return description


def _check_results(member: Member) -> None:
    """Compares a stack with the trial alone. On a GPU, `vmap` may draw other random numbers, so those are left out."""
    member.draws_as_alone = _agrees(member)
    if not member.draws_as_alone:
        with in_eval_mode(member.trainer.model), torch.enable_grad():
            if not ((member.trace.draws or member.trace.dropout_inputs) and _agrees(member)):
                raise CannotFuse("`torch.vmap` gave another loss, gradient or buffer than the trial alone")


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
    if alone < MIN_GAIN * seconds or steps_left * (alone - seconds) < MIN_SAVED_SECONDS:
        times = f"{alone * 1e3:.2g} ms alone, and {seconds * 1e3:.2g} ms for each of {best} fused trials"
        raise CannotFuse(f"fusing would not make it much faster: a step took {times}")
    return best


def _batches(member: Member, trace: Trace) -> Batches:
    batch = member.last.batches[0]
    signature(data := member.load(batch))
    return Batches(data, [each for _, each in tensors(data)], True, batch.size, trace, [0, 0])


def _agrees(member: Member) -> bool:
    trainer, model = member.trainer, member.trainer.model
    stack = Stack([trainer] * 2, member.trace.reached)
    found = stack.backward(iter([_batches(member, member.trace)]))
    gradients, values = stack.tensors_of(1)
    parameters, batches = list(model.parameters()), _batches(member, member.trace)
    scale = (torch.ones_like(found.norm) * found.scale)[1]
    with keeping_buffers(model):
        reseed(0, member.device)
        loss = score(trainer, batches.example, batches.samples)["loss"][0]
        own = torch.autograd.grad(loss / scale, [parameters[at] for at in gradients])
        pairs = [([found.loss[1]], [loss]), ([*gradients.values()], own)]
        pairs += [([it], [buffer]) for it, buffer in zip(values[len(parameters) :], model.buffers(), strict=True)]
        precision = trainer.loss_fn.precision
        tolerance = TOLERANCES[2 if precision.is_half else stack.weights.element_size()]
        tolerance = max(tolerance, 0.02 * (member.device.type == "cuda" and tolerance > 1e-9))  # TF32
        for pair in pairs:
            fused, alone = (torch.cat([each.detach().flatten().double() for each in side]) for side in pair)
            is_finite = alone.isfinite() & fused.isfinite()
            if (fused - alone)[is_finite].norm() > tolerance * alone[is_finite].norm() + tolerance**2:
                return False
    return True


def _step_seconds(member: Member, size: int) -> float:
    stack, batches = Stack([member.trainer] * size, member.trace.reached), _batches(member, member.trace)
    batches = batches._replace(seeds=[0] * size)
    copied, owned = copy.deepcopy((member.trainer.updater.optimizer, [*member.trainer.model.parameters()]))
    rows = range(size if has_kernel(member.trainer.updater.optimizer) else 0)
    updates = [stack.row_update(row, copied, owned) for row in rows]

    def step() -> None:
        found = stack.backward(iter([batches] * len(member.last.batches)))
        stack.clip(found, found.norm)
        for update, skip in zip(updates, stack.skips, strict=False):
            update.step_unless(skip)
        stack.end_step(found)

    return _least_seconds(step, member, TIMED_STEPS if size > FIRST_SIZE else 2)


def _seconds_of_each_member(member: Member) -> float:
    """What a stack cannot share: the logging, and the step of an optimizer that it has no kernel for."""
    trainer = member.trainer
    if has_kernel(trainer.updater.optimizer):
        return BOOKKEEPING_SECONDS

    def all_but_the_optimizer() -> None:
        for batch in member.last.batches:
            loss = score(trainer, member.load(batch), batch.size)["loss"][0]
            torch.autograd.grad(loss, trainable(trainer.model), allow_unused=True)

    with keeping_buffers(trainer.model):
        return max(member.step_seconds - _least_seconds(all_but_the_optimizer, member, 2), BOOKKEEPING_SECONDS)


def _least_seconds(work: Callable[[], None], member: Member, times: int) -> float:
    seconds = math.inf
    for _ in range(times):
        began = time.perf_counter()
        work()
        pending_error(member.device)
        seconds = min(seconds, time.perf_counter() - began)
        member.trainer.context.heartbeat()
    return seconds
