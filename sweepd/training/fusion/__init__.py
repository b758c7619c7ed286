"""Trains several trials as one stacked model, after HFTA (Wang et al., "Horizontally Fused Training Array", 2021).

Each member keeps its own `Trainer`, which does all but the forward and backward passes. The loop goes in runs of
steps that end wherever a member would read its results alone, so that it is logged, stopped and diagnosed just as it
would be then. Any step that the stack cannot take, the members take one after another.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from sweepd.memory import shortage_in
from sweepd.training.data.batch import LazyBatch, Step
from sweepd.training.data.structure import tensors
from sweepd.training.devices import Scalar, pending_error
from sweepd.training.fusion.agreement import check_agreement
from sweepd.training.fusion.member import Member, signature
from sweepd.training.fusion.sizing import NoRoom, explaining_errors
from sweepd.training.fusion.stack import Batches, Gradients, Stack
from sweepd.training.fusion.tracing import CannotFuse, Trace, trace
from sweepd.training.randomness import Use, derive
from sweepd.training.step import StepResult
from sweepd.training.validation import Score, in_eval_mode

TIMED_STEPS = 50  # if the stack is slower over so many steps, twice in a row, its members go on singly; a guess

_DRIFTED = "the trials' computations have come to differ"

Results = list[tuple[Step, float, StepResult[Scalar]]]  # with each step's learning rate


class _Kind(NamedTuple):
    """All that decides what the loss computes for a batch, and how `vmap` runs that."""

    is_training: bool
    signature: tuple[object, ...]
    samples: int
    is_shared: bool


class GroupFailure(Exception):
    """The members cannot be trusted any more, and must go back to their checkpoints."""

    def __init__(self, why: str, *, is_out_of_memory: bool = False) -> None:
        super().__init__(why)
        self.is_out_of_memory = is_out_of_memory


class FusedLoop:
    """Its members have taken their first steps, and have the same `describe`."""

    def __init__(self, members: Sequence[Member], *, watches_speed: bool) -> None:
        self.members = list(members)
        self.fused_steps = self.fused_validations = 0
        self.obstacle: str | None = None  # why the latest step that was not fused was not
        self.validation_obstacle: str | None = None
        self._watches_speed, self._goes_singly, self._has_changed = watches_speed, False, False
        self._alone_seconds = min(each.step_seconds for each in members)
        self._seconds, self._timed_steps, self._was_slower = 0.0, 0, False
        self._traces: dict[_Kind, Trace | CannotFuse] = {}
        self._data_ids: dict[bool, list[int]] = {}  # for training and not: the first member with each one's data
        self._stack: Stack | None = None

    def run(self) -> Iterator[list[Member]]:
        """Yields the members that leave, as they do. The last one that is left leaves to go on by itself."""
        while len(self.members) > 1:
            self._train()
            if left := [each for each in self.members if each.is_done]:
                self.members, self._stack = [each for each in self.members if not each.is_done], None
                yield left
        left, self.members = self.members, []
        yield left

    def _train(self) -> None:
        """Takes one run of steps, and then validates and saves if that is due."""
        members = self.members
        count = min(each.trainer.logger.steps_until_read(each.last) for each in members)
        first = members[0].run(_draw, members[0], count) or []
        plans = [first, *(each.run(_draw, each, len(first) or count) or [] for each in members[1:])]
        marks = {(len(plan), plan[-1].validates, plan[-1].is_last, plan[-1].end) if plan else None for plan in plans}
        results = self._fused_steps(plans) if len(marks) == 1 and first and not self._goes_singly else [[]] * len(plans)
        for member, plan, own in zip(members, plans, results, strict=True):
            member.run(_log, member, plan, own)
        going_on = [each for each in members if not (each.is_done or each.trainer.context.stopped())]
        validates = any(each.last.validates for each in going_on)
        scores = None
        if validates and any(results):
            scores = self._validate() if going_on == members and len(marks) == 1 else None
            self._check_unchanged(members[:1])
        for place, member in enumerate(members):
            if member.last.validates and member in going_on:
                member.run(self._validate_own, member, place, scores and scores[place])
        # All save at the same steps, so that they could go on together.
        saves = [not each.is_done and each.trainer.context.should_save(at_rung=False) for each in members]
        is_pause = any(each.last.at_rung for each in members)
        for member, wants_to in zip(members, saves, strict=True):
            context, step = member.trainer.context, member.last
            if step.is_last or wants_to or (any(saves) and not is_pause):
                member.run(context.save_last if step.is_last else context.save, step.number)
            member.is_done |= step.is_last or bool(context.stopped())

    def _fused_steps(self, plans: Sequence[list[Step]]) -> list[Results]:
        """Takes the steps, up to any that cannot be fused."""
        began, rows, rates = time.perf_counter(), [], []
        try:
            stack = self._stack or self._make_stack()
            self._wanted = self._next_wanted()
            for steps in zip(*plans, strict=True):
                each_batch = enumerate(zip(*(step.batches for step in steps), strict=True))
                loaded = [
                    self._load(batches, reseeds=at == 0 or batches[0].loading_draws) for at, batches in each_batch
                ]
                try:
                    found = stack.backward(loaded)
                except BaseException:
                    stack.restore_buffers()
                    raise
                if self.members[0].trainer.config.on_nonfinite == "stop":
                    found = stack.stop_at_first_skip(found)
                rates.append(
                    [each.trainer.schedule.apply(step) for each, step in zip(self.members, steps, strict=True)]
                )
                rows.append(self._update(stack, steps, found))
        except Exception as error:
            self._note_failure(error)
        if not rows:
            return [[] for _ in plans]
        by_member = torch.stack(rows).permute(2, 0, 1).tolist()
        self.fused_steps += len(rows)
        self._check_speed(time.perf_counter() - began, len(rows))
        return [
            list(zip(plan, lrs, map(StepResult._make, own), strict=False))
            for plan, lrs, own in zip(plans, zip(*rates, strict=True), by_member, strict=True)
        ]

    def _update(self, stack: Stack, steps: Sequence[Step], found: Gradients) -> torch.Tensor:
        try:
            members, is_watched = self.members, steps[0].number >= self._wanted
            for place, member in enumerate(members if is_watched else ()):
                scale = found.scale if isinstance(found.scale, float) else found.scale[place]
                with stack.lending_gradients(place):
                    for callback in member.trainer.callbacks.values():
                        callback.before_step(steps[place], scale)
            stack.clip(found, self._clip_norms)
            for place, (update, skip) in enumerate(zip(stack.updates, stack.skips, strict=True)):
                if update:
                    update.step_unless(skip)
                    continue
                with stack.lending_gradients(place):
                    members[place].run(members[place].trainer.updater.step_optimizer, skip)
            if is_watched:
                for callback in (each for member in members for each in member.trainer.callbacks.values()):
                    callback.after_step()
                self._wanted = self._next_wanted()
            row = stack.end_step(found)
            if members[0].trainer.average.is_due(steps[0]):
                for member, step in zip(members, steps, strict=True):
                    member.trainer.average.add(step)
        except Exception as error:  # some members may have stepped, so the step cannot be taken again
            why = f"a fused optimizer step failed ({type(error).__name__}: {error})"
            raise GroupFailure(why, is_out_of_memory=bool(shortage_in(error))) from error
        return row

    def _validate(self) -> list[list[Score]] | None:
        """Returns each member's scores on `val_data`, or None if each has to validate by itself."""
        members, stack = self.members, self._stack
        sources = [source for each in members if each.may_fuse_validation and (source := each.trainer.validator.source)]
        if stack is None or len(sources) < len(members):
            return None
        names, rows, ones = [], [], torch.ones(len(members), dtype=torch.float64, device=members[0].device)
        try:
            with contextlib.ExitStack() as modes:
                epochs = []
                for member, source in zip(members, sources, strict=True):
                    member.enter()
                    modes.enter_context(in_eval_mode(member.trainer.model))
                    epochs.append(list(source.epoch(0)))
                if not all(map(stack.holds, range(len(members)))):
                    return None
                for batches in zip(*epochs, strict=True):
                    for name, pair in stack.score(self._load(batches, reseeds=True)).items():
                        names.append((batches, name))
                        rows += [ones * each for each in pair]
        except Exception as error:
            if isinstance(error, GroupFailure):
                raise
            self.validation_obstacle = _explain(error)
            return None
        self.fused_validations += 1
        by_member = torch.stack(rows).view(len(names), 2, -1).permute(2, 0, 1).tolist() if rows else [[]] * len(members)
        return [
            [(batches[place], name, mean, weight) for (batches, name), (mean, weight) in zip(names, own, strict=True)]
            for place, own in enumerate(by_member)
        ]

    def _validate_own(self, member: Member, place: int, scores: list[Score] | None) -> None:
        if self._goes_singly or member.last.is_last:
            member.trainer.validate(member.last, scores)
            return
        watched = member.watching_seconds
        changes = member.validate(scores)
        self._seconds += member.watching_seconds - watched
        self._has_changed |= changes.loss
        if changes.metrics:
            self._traces = {kind: known for kind, known in self._traces.items() if kind.is_training}
        if changes.data:
            self._data_ids = {}
        if changes.loss or not (self._stack and self._stack.holds(place)):
            self._stack = None

    def _make_stack(self) -> Stack:
        members = self.members
        if self._has_changed:
            self._compare_again()
        stack = Stack([each.trainer for each in members], members[0].trace.reached)
        stack.adopt()
        norms = [each.trainer.config.clip_norm or math.inf for each in members]
        self._clip_norms = stack.weights.new_tensor(norms) if min(norms) < math.inf else None
        self._data_ids = {}
        self._stack = stack
        return stack

    def _compare_again(self) -> None:
        self._traces, self._has_changed, self._goes_singly = {}, False, True
        found = []
        for member in self.members:
            member.enter()
            member.check()
            try:
                found.append(member.describe())
            finally:
                self._check_unchanged([member])
        if any(each != found[0] for each in found):
            raise CannotFuse(_DRIFTED)
        self._goes_singly = False

    def _load(self, batches: Sequence[LazyBatch], *, reseeds: bool) -> Batches:
        """Members share a batch only if their data is equal, and they ask for the same samples with the same seed."""
        members, loaded, own, is_training = self.members, {}, [], torch.is_grad_enabled()
        if is_training not in self._data_ids:
            data = [each.data[not is_training] for each in members]
            self._data_ids[is_training] = [
                next(at for at, it in enumerate(data) if it is each or it.equals(each)) for each in data
            ]
        for member, data_id, batch in zip(members, self._data_ids[is_training], batches, strict=True):
            if (key := (data_id, batch.identity())) not in loaded:
                loaded[key] = member.load(batch)
            own.append(loaded[key])
        [shape, *others] = {*map(signature, loaded.values())}
        if others or len({batch.size for batch in batches}) > 1:
            raise CannotFuse("the trials' batches differ in shape")
        leaves = [[each for _, each in tensors(data)] for data in (own if len(loaded) > 1 else own[:1])]
        stacked = [torch.stack(each) for each in zip(*leaves, strict=True)] if leaves[1:] else leaves[0]
        found = Batches(own[0], stacked, len(loaded) == 1, batches[0].size, Trace(), None)
        known = self._traces.get(kind := _Kind(is_training, shape, found.samples, found.is_shared))
        if isinstance(known, CannotFuse):
            raise known.with_traceback(None)
        # What a fast path does in validation may show only on some batches, so the first time all are compared.
        is_checked = known is None or not (is_training or self.fused_validations)
        if known is None or is_checked or (reseeds and (known.draws or known.dropout_inputs)):
            found = found._replace(seeds=[derive(batch.seed, Use.FORWARD, 0) for batch in batches])
        if known is None or is_checked:
            known = self._verify(kind, found, own, known)
        members[0].enter()
        return found._replace(trace=known, seeds=found.seeds if reseeds else None)

    def _verify(self, kind: _Kind, batches: Batches, own: Sequence[Any], known: Trace | None) -> Trace:
        """Code may take another branch for a batch of another shape, so each shape is compared anew."""
        assert self._stack
        rows = dict(enumerate(zip(self.members[: 1 if known else None], own, strict=False)))
        try:
            with explaining_errors():
                found = self._traces[kind] = known or self._trace(batches, own)
                check_agreement(self._stack, batches._replace(trace=found), rows)
        except CannotFuse as obstacle:
            if isinstance(obstacle, NoRoom) and kind.is_training:
                raise GroupFailure("the group ran out of memory", is_out_of_memory=True) from None
            self._traces[kind] = obstacle
            raise
        finally:
            if kind.is_training:
                self._check_unchanged(self.members[:1])
        return found

    def _trace(self, batches: Batches, own: Sequence[Any]) -> Trace:
        assert self._stack
        self.members[0].enter()
        allows_any_layout, traces = self._stack.check_control_flow(batches), []
        for member, data in zip(self.members, own, strict=True):
            member.enter()
            traces.append(trace(member.trainer, data, batches.samples))
        if any(each.operations != traces[0].operations for each in traces):
            raise CannotFuse(_DRIFTED)
        return replace(traces[0], allows_any_layout=allows_any_layout)

    def _check_unchanged(self, members: Sequence[Member]) -> None:
        try:
            for member in members:
                member.enter()
                member.check_unchanged()
        except CannotFuse as obstacle:
            raise GroupFailure(str(obstacle)) from None

    def _note_failure(self, error: Exception) -> None:
        """If the error is a member's own, it will meet it again as it takes the step alone."""
        if isinstance(error, GroupFailure):
            raise error
        if pending_error(self.members[0].device) or shortage_in(error):
            why = "the group ran out of memory" if shortage_in(error) else "a fused step broke the GPU's context"
            raise GroupFailure(why, is_out_of_memory=True) from error
        self.obstacle = _explain(error)

    def _check_speed(self, seconds: float, steps: int) -> None:
        """A group that has shrunk, or whose checks take long, may be slower than its members alone."""
        self._seconds, self._timed_steps = self._seconds + seconds, self._timed_steps + steps * len(self.members)
        if self._watches_speed and self._timed_steps >= TIMED_STEPS * len(self.members):
            was_slower, self._was_slower = self._was_slower, self._seconds > self._timed_steps * self._alone_seconds
            self._seconds, self._timed_steps, self._goes_singly = 0, 0, was_slower and self._was_slower

    def _next_wanted(self) -> float:
        return min(each.next_wanted for member in self.members for each in member.trainer.callbacks.values())


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, CannotFuse) else f"a fused pass raised {type(error).__name__}: {error}"


def _draw(member: Member, count: int) -> list[Step]:
    steps = []
    for step in islice(member.steps, count):
        steps.append(step)
        if step.validates:
            break
    return steps


def _log(member: Member, plan: Sequence[Step], results: Results) -> None:
    """Logs the fused steps, and takes the others alone."""
    trainer, context = member.trainer, member.trainer.context
    if results:
        member.last = plan[len(results) - 1]
        context.count_fused_steps(len(results))
        trainer.logger.add_all(results)
    for member.last in plan[len(results) :]:
        if context.stopped():
            return
        trainer.train_step(member.last)
