"""Keeps the weights that earned a trial's score, in a form that loads into the plain model."""

from __future__ import annotations

import json
import math
import os
import shutil
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Mapping, Sequence

    Writer = Callable[[str], None]  # puts a framework's own checkpoint in a folder

WEIGHTS, ABOUT, CHECKPOINT = "weights.pt", "about.json", "checkpoint"

# With `summary: last` the final weights are nearly always the right ones, so saving earlier ones is only insurance.
# The time that it may take, and the limits below, are guesses.
SAVING_SHARE = 0.02
FREE_SECONDS = 0.05
GUESSED_BYTES_PER_SECOND = 500e6
MAX_SNAPSHOT_BYTES = 2e9  # of host memory
BYTES_PER_BEAT = 2**22

# The classes that put a prefix on the keys of the model inside them.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module", "DataParallel": "module"}

# The parameters in each kind of model's fingerprint. They are chosen once, since layers are frozen and thawed.
_sampled: dict[tuple[type, int], list[int]] = {}


class WeightsKeeper:
    """Is offered the models at each report of the sweep's metric, and saves those that the trial will be ranked on.

    Its folder always holds one complete set of weights. With an `owner`, only that process saves, and no fork of it.
    """

    def __init__(
        self,
        folder: str,
        *,
        goal: str,
        summary: str,
        max_size: int,
        may_be_cut: bool,
        note: Callable[[str, str], None],
        beat: Callable[[], None] = lambda: None,
        owner: int | None = None,
    ) -> None:
        self.group_size = 1  # fused trials share the time that saving may take
        self._folder = folder
        self._sign = 1 if goal == "minimize" else -1
        self._keeps_best = summary == "best"
        self._never_skips = self._keeps_best or may_be_cut
        self._max_size = max_size
        self._note = note
        self._beat = beat
        self._owner = owner
        self._began = time.monotonic()
        self._spent = 0.0
        self._cost: float | None = None
        self._latest: tuple[float, str, list[Any]] | None = None  # the last report's value, time and fingerprint
        self._is_saved = self._has_failed = False

    def offer(self, value: float, when: str, models: Sequence[Any], checkpoint: Writer | None = None) -> None:
        if not (models and math.isfinite(value)):
            return
        self._latest, self._is_saved = (value, when, fingerprint(models)), False
        kept = self._kept_value() if self._keeps_best else None
        is_beaten = kept is not None and self._sign * kept <= self._sign * value
        if not is_beaten and (self._never_skips or self._can_afford(models)):
            self._save(value, when, models, checkpoint)
            self._is_saved = True

    def finish(self, models: Sequence[Any], checkpoint: Writer | None = None, returned: float | None = None) -> None:
        """Saves the final weights, unless those that earned the score are kept. A `returned` number is the score."""
        has_scoring_weights = self._is_saved or (self._keeps_best and self._kept_value() is not None)
        if not models or (has_scoring_weights and returned in (None, self._kept_value())):
            return
        if self._latest and not self.have_changed(models):
            self._save(*self._latest[:2], models, checkpoint)
        else:
            self._save(None, "the end of training", models, checkpoint)
        self._is_saved = True

    def clear(self) -> None:
        if self._is_owner:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._latest, self._is_saved = None, False

    def have_changed(self, models: Sequence[Any]) -> bool:
        """Returns whether the weights differ from those of the last report."""
        return self._latest is not None and self._latest[2] != fingerprint(models)

    def note_restored(self, metric: str) -> None:
        if not self._keeps_best:
            self._note(*restored_note(metric))

    @property
    def _is_owner(self) -> bool:
        return self._owner in (None, os.getpid())

    def _kept_value(self) -> float | None:
        """Reads the kept value from the disk, since an earlier attempt or another process may have written it."""
        try:
            with open(os.path.join(self._folder, ABOUT)) as file:
                value: float | None = json.load(file)["value"]
        except OSError:
            return None
        return value

    def _can_afford(self, models: Sequence[Any]) -> bool:
        if self._cost is None:
            self._cost = size_of([model.state_dict() for model in models]) / GUESSED_BYTES_PER_SECOND
        allowed = FREE_SECONDS + SAVING_SHARE * (time.monotonic() - self._began)
        return self._spent + self._cost <= allowed / self.group_size

    def _save(self, value: float | None, when: str, models: Sequence[Any], checkpoint: Writer | None) -> None:
        if self._has_failed or not self._is_owner:
            return
        began, draft = time.monotonic(), self._folder + ".new"
        try:
            os.makedirs(os.path.join(draft, CHECKPOINT), exist_ok=True)
            states = [plain_state_dict(model) for model in models]
            write(states if len(states) > 1 else states[0], os.path.join(draft, WEIGHTS), self._max_size, self._beat)
            with open(os.path.join(draft, ABOUT), "w") as file:
                json.dump({"value": value, "moment": when}, file)
            if checkpoint:
                self._write_checkpoint(checkpoint, os.path.join(draft, CHECKPOINT))
            shutil.rmtree(self._folder, ignore_errors=True)
            os.rename(draft, self._folder)
        except Exception as error:
            self._has_failed = True
            shutil.rmtree(draft, ignore_errors=True)
            self._note("weights_not_kept", f"Its weights from {when} were not kept: {_explain(error)}.")
        self._cost = time.monotonic() - began
        self._spent += self._cost

    def _write_checkpoint(self, checkpoint: Writer, folder: str) -> None:
        try:
            checkpoint(folder)
        except Exception as error:
            shutil.rmtree(folder, ignore_errors=True)
            self._note("checkpoint_not_kept", f"Only its weights are kept, with no checkpoint: {_explain(error)}.")


class ModelCopy:
    """A copy of a model's weights that `WeightsKeeper` accepts as a model. A large model is only fingerprinted."""

    def __init__(self, model: Any, *, has_weights: bool) -> None:
        self.fingerprint = fingerprint([model])
        self.has_weights = has_weights and size_of(model.state_dict()) <= MAX_SNAPSHOT_BYTES
        state = plain_state_dict(model) if self.has_weights else {}
        self._state = {key: value.clone() if hasattr(value, "clone") else value for key, value in state.items()}

    def differs_from(self, model: Any) -> bool:
        return self.fingerprint != fingerprint([model])

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def named_modules(self, **_: Any) -> list[Any]:
        return []


class BeatingFile:
    """A file whose writes count as progress, so that a long save is no stall."""

    def __init__(self, file: Any, beat: Callable[[], None]) -> None:
        self._file, self._beat, self.flush = file, beat, file.flush
        self._since_beat = 0  # bytes

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), BYTES_PER_BEAT):
            self._since_beat += self._file.write(view[start : start + BYTES_PER_BEAT])
            if self._since_beat >= BYTES_PER_BEAT:
                self._since_beat = 0
                self._beat()
        return len(view)


def restored_note(metric: str) -> tuple[str, str]:
    return "restored_weights", (
        f"Other weights were loaded after its last `{metric}`, and it is still ranked by that. If they are its best "
        "ones, rank by those: add `summary: best` to `metric`."
    )


def plain_state_dict(model: Any) -> dict[str, Any]:
    """Returns the state dict on the CPU, without the prefixes that DDP, `torch.compile` and their like add."""
    state = dict(model.state_dict())
    for path, module in reversed(list(model.named_modules(remove_duplicate=False))):  # the innermost first
        inner = next((_WRAPPERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)
        if inner:
            state = without_prefix(state, f"{path}." if path else "", f"{inner}.")
    if type(model).__name__ == "AveragedModel":  # one that the model owns is a part of it
        state.pop("n_averaged")
        state = without_prefix(state, "", "module.")
    return on_cpu(state)


def without_prefix(state: Mapping[str, Any], outer: str, prefix: str) -> dict[str, Any]:
    whole = outer + prefix
    return {outer + key[len(whole) :] if key.startswith(whole) else key: value for key, value in state.items()}


def on_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.cpu() if hasattr(value, "cpu") else value for key, value in state.items()}


def write(states: Any, path: str, max_size: int, beat: Callable[[], None]) -> None:
    if size_of(states) > max_size:
        raise ValueError(f"their {size_of(states):,} bytes are more than `checkpoints.max_size`")
    save = sys.modules["torch"].save
    with open(path, "wb") as file:
        # The hook listens only for the script's own saves.
        getattr(save, "__wrapped__", save)(states, BeatingFile(file, beat))


def size_of(state: Any) -> int:
    """Returns the bytes of the tensors in `state`, counting shared ones once."""
    sizes, waiting = {}, [state]
    while waiting:
        item = waiting.pop()
        if isinstance(item, (dict, list, tuple)):
            waiting += item.values() if isinstance(item, dict) else item
        elif hasattr(item, "data_ptr") and not item.is_sparse:
            sizes[item.data_ptr()] = item.numel() * item.element_size()
    return sum(sizes.values())


def fingerprint(models: Sequence[Any]) -> list[Any]:
    """Samples a few trained values, which almost any optimizer step or load changes."""
    if isinstance(models[0], ModelCopy):
        return models[0].fingerprint
    found = [each for model in models for each in model.parameters() if type(each).__name__ == "Parameter"]
    trained = [place for place, each in enumerate(found) if each.requires_grad] or [*range(len(found))]
    places = _sampled.setdefault((type(models[0]), len(found)), trained[:: len(trained) // 6 + 1] + trained[-1:])
    return [sample_of(found[place]) for place in places]


def sample_of(tensor: Any) -> str:
    numbers = tensor.detach().flatten()
    return repr(numbers[:: len(numbers) // 8 + 1].tolist())


def _explain(error: Exception) -> str:
    text = " ".join(str(error).split())[:300].rstrip(".")
    return text if type(error) is ValueError else f"{type(error).__name__}: {text}"
