"""The one interface between a training and its trial, and the checkpoints that pass through it.

This module imports torch only inside functions, because a script's runner uses it too.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from sweepd.divergence import BASELINE, DivergenceDetector
from sweepd.errors import TrialStopped, TrialSuspended
from sweepd.findings import Findings
from sweepd.protocol import Outcome

# Outside a sweep no other trial is waiting for the device, so a loss gets more time to recover. Both are guesses.
HOPELESS_GROWTH = 1_000  # times the first loss
RECOVERY_STEPS = 50

LoadMode = Literal["resume", "fork"]


class TrialContext(ABC):
    """Everything that a training knows of its trial. No method raises to stop the training: `stopped` says when to.

    A pause is a save after which `stopped` has an answer and `will_resume` is true.
    """

    rungs: Sequence[float] = ()  # the shares of the training at which the sweep wants a validation
    metric: str | None = None  # the name that the sweep ranks trials by
    preview_bytes = 0  # the host memory that a preview from averaged weights may take; 0 if the sweep wants none
    will_resume = False  # whether the stop leaves the trial to be run again
    group_size = 1  # how many trials share the process, as members of a fused group
    has_neighbours = False  # other trials may be using memory that it needs
    _outcome: Outcome | None = None

    def start(self, length: int | None, checkpointer: "Checkpointer | None") -> int:
        """Declares the training's length, loads the trial's checkpoint if any, and returns the steps already done."""
        return 0

    def train_fused(self, trainer: Any, steps: Iterator[Any]) -> bool:
        """May take some or all of `fit`'s steps in a fused group. Says whether the training is over."""
        return False

    def count_fused_steps(self, count: int) -> None:  # noqa: B027
        """Counts steps that the optimizer's hooks have not seen."""

    @abstractmethod
    def report(self, metrics: Mapping[str, float], step: int, position: float) -> None:
        """Records metrics. `position` is how much of the declared length is done."""

    def annotate(self, findings: Findings) -> None:  # noqa: B027
        """Records notes, layer statistics or a micro-batch split."""

    def heartbeat(self) -> None:  # noqa: B027
        """Says that the training is making progress. It is cheap enough to call for every batch."""

    def should_save(self, *, at_rung: bool) -> bool:
        """Says whether to call `save`. Every rank must ask, between every two steps."""
        return False

    def save(self, step: int) -> None:  # noqa: B027
        """Writes a checkpoint of the parts that `start` was given."""

    def save_last(self, step: int) -> None:  # noqa: B027
        """Writes a checkpoint after the last step, from which another trial may be forked. Every rank must call it."""

    def stopped(self) -> Outcome | None:
        """Returns the reason why the training must stop, if it must. It never waits."""
        return self._outcome

    def finish(self, outcome: Outcome) -> None:
        """Ends the trial. The first outcome stands, but a later one may add the diagnosis of a divergence."""
        if outcome.replaces(self._outcome):
            self._outcome = outcome


class StandaloneContext(TrialContext):
    """The context of `sweepd.fit` outside a sweep. There is no pruner, so it stops a diverging loss itself."""

    def __init__(self) -> None:
        self._detector = DivergenceDetector("loss")
        self._last_healthy_step = 0

    def report(self, metrics: Mapping[str, float], step: int, position: float) -> None:
        detector = self._detector
        if BASELINE in metrics:
            detector.rebase(metrics[BASELINE])
        detector.add(metrics.get("loss", math.nan))
        if not detector.blown_up:
            self._last_healthy_step = step
        detector.diverged &= detector.growth > HOPELESS_GROWTH or step - self._last_healthy_step > RECOVERY_STEPS
        if detector.diverged:
            self.finish(Outcome(state="diverged", reason=detector.reason()))


def raise_if_stopped(context: TrialContext) -> None:
    """Turns a stop into the exception that unwinds the user's code. Only `Trial` and `fit` call this."""
    if outcome := context.stopped():
        raise (TrialSuspended if context.will_resume else TrialStopped)(outcome.reason)


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpointer:
    """Saves and loads the named parts of a training.

    Resuming restores every part exactly. Forking starts a trial from another trial's checkpoint, with other
    hyperparameters: a module takes its weights, a part with a `fork_from(state)` method takes what that method
    chooses, and any other part starts afresh.
    """

    def __init__(self, **parts: Stateful) -> None:
        self.parts = parts

    def save(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load(self, saved: Mapping[str, Any], mode: LoadMode) -> None:
        if saved.keys() != self.parts.keys():
            raise ValueError("the code no longer keeps the same things")
        for name, part in self.parts.items():
            if mode == "resume" or isinstance(part, sys.modules["torch"].nn.Module):
                part.load_state_dict(saved[name])
            elif hasattr(part, "fork_from"):
                part.fork_from(saved[name])


def load_checkpoint(path: Path) -> Any:
    """Loads on the CPU, so that the GPU never holds the model twice. `device_when_saved` says where a tensor was."""
    import torch

    def remember(storage: Any, location: str) -> Any:
        storage.sweepd_location = location
        return storage

    # A checkpoint may hold the user's own objects, and it comes from the same server as the code.
    try:
        return torch.load(path, map_location=remember, weights_only=False)
    except RuntimeError:  # torch takes no function here for a tensor that wraps others, as a quantized one does
        return torch.load(path, map_location="cpu", weights_only=False)


def device_when_saved(tensor: Any) -> str:
    import torch

    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return getattr(tensor.untyped_storage(), "sweepd_location", "cpu")


def pack_folder(folder: Path) -> dict[str, Any]:
    """Maps a folder's files into tensors, which `torch.save` writes without a copy in memory."""
    import torch

    return {
        str(path.relative_to(folder)): torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
        for path in filter(Path.is_file, sorted(folder.rglob("*")))
    }


def unpack_folder(files: Mapping[str, Any], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content.numpy().tofile(folder / name)
