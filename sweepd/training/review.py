"""The notes that are written as a training ends, each with its evidence and what to try."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from sweepd.errors import TrainingError, TrialStopped, TrialSuspended
from sweepd.findings import Diagnosis
from sweepd.text import counted, shortened
from sweepd.training import trends
from sweepd.training.history import Notebook
from sweepd.training.layers import Layers
from sweepd.training.plan import Plan, Window
from sweepd.training.tally import Tally

LEAST_UPDATES_TO_JUDGE_CLIPPING = 20
MANY_OVERFLOWS = 0.25  # of the updates; a few are how the fp16 loss scale finds its level
TINY_RATIO = 1e-4  # of a step to the weights; about 1e-3 is usual
WILD_RATIO = 0.05
STANDS_OUT = 20  # times the other layers'


@dataclass(frozen=True)
class Review:
    notebook: Notebook
    tally: Tally
    layers: Layers
    plan: Plan
    clip_norm: float | None
    explain: Callable[[Window], Diagnosis]

    @contextlib.contextmanager
    def afterwards(self) -> Iterator[None]:
        """A training that was pruned, or died, has as much to say as one that ended."""
        try:
            yield
        except (TrialStopped, TrainingError) as error:
            if not isinstance(error, TrialSuspended):
                self._write(explained=getattr(error, "state", None) is not None)
            raise
        self._write(explained=False)

    def _write(self, *, explained: bool) -> None:
        if not self.tally.losses:
            return
        self._unreached_parameters()
        self._unstable_layer()
        if not explained:  # or these would only be its symptoms
            self._non_finite_updates()
            self._clipping()
            if not (self._oscillation() or self._overfitting()):
                self._stall()

    def _unreached_parameters(self) -> None:
        if names := self.layers.unreached():
            self.notebook.note(
                "no_gradient",
                f"{counted(len(names), 'trainable parameter')} never got a gradient "
                f"({shortened(', '.join(names), 200)}); look for a `.detach()` or a layer that is not called, or else "
                "`freeze` them.",
                parameters=names,
            )

    def _unstable_layer(self) -> None:
        ratios = self._usual_ratios()
        if len(ratios) < 2:
            return
        worst = max(ratios, key=ratios.__getitem__)
        others = median(ratio for layer, ratio in ratios.items() if layer != worst)
        if ratios[worst] > max(WILD_RATIO, STANDS_OUT * others):
            self.notebook.note(
                "unstable_layer",
                f"An update changes `{worst}` by {ratios[worst]:.0%} of its weights, against {others:.2%} for the "
                "other layers; give it a lower rate with `param_groups`, or larger initial weights.",
                layer=worst,
                update_ratio=ratios[worst],
                others=others,
            )

    def _non_finite_updates(self) -> None:
        tally = self.tally
        if window := tally.last_skipped:
            found = self.explain(window)
            why = 'pass `on_nonfinite="stop"` for a diagnosis.' if found.cause == "unknown" else found.reason
            self.notebook.note(
                "skipped_updates",
                f"Skipped {tally.skipped:,} of {counted(tally.updates, 'update')} as NaN or infinite, the last at "
                f"update {window.update:,}: {why}",
                count=tally.skipped,
                update=window.update,
                **found.as_dict(),
            )
        if tally.zeroed:
            self.notebook.note(
                "zeroed_updates",
                f"Zeroed NaN or infinite gradients in {tally.zeroed:,} of {counted(tally.updates, 'update')}; pass "
                '`on_nonfinite="stop"` to find where they come from.',
                count=tally.zeroed,
            )
        if tally.overflowed > MANY_OVERFLOWS * tally.updates:
            self.notebook.note(
                "overflowed_updates",
                f"Lost {tally.overflowed:,} of {counted(tally.updates, 'update')} to overflows of the fp16 loss scale; "
                'train for longer, scale the loss down, or use `precision="bf16"`.',
                count=tally.overflowed,
            )

    def _clipping(self) -> None:
        norms = self.tally.grad_norms
        if self.clip_norm is None or len(norms) < LEAST_UPDATES_TO_JUDGE_CLIPPING:
            return
        share = sum(norm > self.clip_norm for norm in norms) / len(norms)
        if share > 0.5:
            rare = sorted(norms)[len(norms) * 9 // 10]
            self.notebook.note(
                "clipping",
                f"Clipping at {self.clip_norm:g} fired on {share:.0%} of updates, so it sets the step's size instead "
                f"of catching spikes; try `clip_norm` {rare:.2g}, which a tenth of the gradients exceed.",
                share=share,
                median_norm=median(norms),
                suggested=rare,
            )

    def _oscillation(self) -> bool:
        losses, scale = self.tally.losses, abs(self.tally.losses[0])
        found = trends.swings(self._values("val_loss"), scale)
        if not found and not self.plan.validate_every:
            found = trends.swings(self._values("epoch_loss"), scale)
        if not found and self.plan.source.is_shuffled:
            found = trends.swings_between_stretches(losses, scale)
        if found:
            self.notebook.note(
                "oscillation",
                f"The loss oscillates: it jumped up {found.times} times, typically by {found.typical:.3g}; try a lower "
                "learning rate, a decaying schedule or a larger batch.",
                **found._asdict(),
            )
        return bool(found)

    def _overfitting(self) -> bool:
        history = self.notebook.history
        if found := trends.overfit(history.get("epoch_loss", []), history.get("val_loss", [])):
            self.notebook.note(
                "overfitting",
                f"It overfits: `val_loss` rose from {found.best:.3g} at update {found.best_update:,} to "
                f"{found.last:.3g} while the training loss fell; train for less long, or add weight decay or dropout.",
                **found._asdict(),
            )
        return bool(found)

    def _stall(self) -> None:
        if found := trends.stall(self.tally.losses, self._values("val_loss")):
            ratio = median(self._usual_ratios(least_samples=1).values() or [0])
            advice = (
                f"an update changes the weights by only {ratio:.1g} of their size, so try a higher learning rate"
                if ratio < TINY_RATIO
                else "try a lower learning rate, and check that the labels match the inputs, and the outputs' shape"
            )
            self.notebook.note(
                "stall",
                f"The loss has stalled: {found.first:.3g} at the start, and {found.last:.3g} at the end; {advice}.",
                **found._asdict(),
                update_ratio=ratio,
            )

    def _usual_ratios(self, least_samples: int = 3) -> dict[str, float]:
        """Without the first update, when layers that start near zero change most."""
        samples = [sample for sample in self.notebook.history.layers[1:] if sample.update_ratio]
        if len(samples) < least_samples:
            return {}
        return {
            layer: median(sample.update_ratio.get(layer, 0) for sample in samples) for layer in samples[-1].update_ratio
        }

    def _values(self, name: str) -> list[float]:
        return [value for _, value in self.notebook.history.get(name, [])]
