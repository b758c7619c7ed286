"""Prepares the model for `fit`, and afterwards undoes what was changed only for that training."""

import gc
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from sweepd.errors import InputError
from sweepd.hook.names import plain_name
from sweepd.memory import Circumstances, MemoryLog, diagnose_shortage, shortage_in
from sweepd.text import did_you_mean, in_words, shortened
from sweepd.training.config import FitConfig
from sweepd.training.devices import by_kind, read_back
from sweepd.training.history import Recorder

_BatchNorm = nn.modules.batchnorm._BatchNorm

# The search for a second copy of the weights. These are guesses.
MIN_COPY_BYTES = 2**20  # a smaller copy costs less than the search
MIN_COPIED_SHARE = 0.4
FINGERPRINT_SIZE = 256  # entries, roughly


@contextmanager
def prepared(
    config: FitConfig, device: torch.device, recorder: Recorder, ranks: int, trials: int
) -> Iterator[nn.Module]:
    """Yields the model unwrapped, frozen, in training mode and on the device. `trials` share the process."""
    with ExitStack() as undo:
        model = _without_data_parallel(config.model, recorder, undo)
        _enter_training_mode(model, recorder)
        _freeze(model, config.freeze if isinstance(config.freeze, list | tuple) else [config.freeze], undo)
        _move(model, device)
        if trials == 1:
            _note_second_copy(model, recorder)
        if config.accumulation_steps > 1 and couples_samples(model):
            message = "BatchNorm sees each batch alone, so accumulating is not the same as a larger batch."
            recorder.note("batch_norm", message)
        if ranks > 1:
            _check_data_parallel(model)
        yield model


def flatten_recurrent_weights(model: nn.Module) -> None:
    """Compacts RNN weights after a copy, move or load. Otherwise cuDNN would compact them at every call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def couples_samples(model: nn.Module, *, training: bool = True) -> bool:
    """Says whether BatchNorm makes a sample's output depend on the rest of its batch."""
    scripted = [module for module in model.modules() if "BatchNorm" in getattr(module, "original_name", "")]
    norms = [*scripted, *(module for module in model.modules() if isinstance(module, _BatchNorm))]
    return any((training and norm.training) or getattr(norm, "running_mean", None) is None for norm in norms)


def needs_two_samples(model: nn.Module) -> bool:
    return any(each.training and isinstance(each, nn.BatchNorm1d | nn.LazyBatchNorm1d) for each in model.modules())


def parameters_matching(model: nn.Module, pattern: object, argument: str) -> list[nn.Parameter]:
    """Finds the parameters whose name, or whose module's name, matches the glob `pattern`."""
    if not isinstance(pattern, str):
        raise InputError(f'`{argument}` takes patterns of names, such as "encoder.*", not {pattern!r:.60}.')
    named = [(plain_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)]
    if found := [each for name, each in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]:
        return found
    names = [name for name, _ in named]
    hint = did_you_mean(pattern, {*names, *(name.rpartition(".")[0] for name in names)})
    raise InputError(
        f"`{argument}` has `{pattern}`, which matches no parameter{hint} They are {shortened(', '.join(names), 200)}"
    )


def _check_data_parallel(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) or type(module).__name__.startswith(("FSDP", "FullySharded")):
            raise InputError(
                f"`{name or 'model'}` has the ranks talk during its forward pass, but in `fit` they need not run the "
                "same number of passes; use plain modules, or write your own loop."
            )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("Each rank would start the lazy modules differently; call the model once before `fit`.")


def _move(model: nn.Module, device: torch.device) -> None:
    try:
        model.to(device)
    except RuntimeError as error:
        if not (shortage := shortage_in(error)):
            raise
        known = Circumstances(f"as the model was moved to {device}", "try a smaller model")
        raise diagnose_shortage(shortage, MemoryLog(device), known).as_error("oom") from error


def _without_data_parallel(model: nn.Module, recorder: Recorder, undo: ExitStack) -> nn.Module:
    wrappers = [module for module in model.modules() if isinstance(module, nn.DataParallel)]
    for wrapper in wrappers:  # a nested one cannot be removed, but with no devices it only passes the call on
        undo.callback(setattr, wrapper, "device_ids", wrapper.device_ids)
        wrapper.device_ids = []
    if wrappers:
        recorder.note(
            "data_parallel",
            f"The model was wrapped in DataParallel{' more than once' if wrappers[1:] else ''}, which copies it at "
            "every step and breaks `self.parameters()`, so it is trained unwrapped, on one device; drop the wrapper.",
        )
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):  # `fit` all-reduces by itself
        model = model.module
    return model


def _enter_training_mode(model: nn.Module, recorder: Recorder) -> None:
    """Calls `train`, unless only some modules are in eval mode, since that is how BatchNorm is frozen."""
    if not model.training:
        model.train()
    for name, module in model.named_modules():
        if not module.training and isinstance(module, nn.Dropout | nn.RNNBase):
            message = f"`{name}` is in eval mode, as loaded models are; call `model.train()` unless that is meant."
            recorder.note("eval_mode", message, module=name)
            return


def _freeze(model: nn.Module, patterns: Sequence[object], undo: ExitStack) -> None:
    frozen = {
        each for pattern in patterns if pattern is not None for each in parameters_matching(model, pattern, "freeze")
    }
    for parameter in frozen:
        undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        parameter.requires_grad = False
    for module in model.modules():  # or its running statistics would go on changing
        if isinstance(module, _BatchNorm) and module.training and module.weight in frozen and module.bias in frozen:
            undo.callback(module.train)
            module.eval()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("`freeze` matches every trainable parameter; leave something to train.")


def _note_second_copy(model: nn.Module, recorder: Recorder) -> None:
    """Looks for a second copy of the weights, left by loading the model twice or by keeping a state dict."""
    own: dict[torch.Tensor, str] = {
        each: name for name, each in model.named_parameters() if type(each) is nn.Parameter and each.ndim > 1
    }
    total = sum(each.nbytes for each in own)
    if total < MIN_COPY_BYTES:
        return
    kinds = {(each.shape, each.dtype, each.device) for each in own}
    found = (each for each in gc.get_referrers(torch.Tensor, nn.Parameter) if _is_plain(each))
    alive = [each for each in found if (each.shape, each.dtype, each.device) in kinds]

    # The layers of a stack often start out equal, so they share an origin and do not count as copies.
    origins = {each: _unnumbered(own[each]) if each in own else each.data_ptr() for each in [*own, *alive]}
    fingerprints = _fingerprints(list(origins))
    alike: defaultdict[object, dict[object, torch.Tensor]] = defaultdict(dict)
    for tensor, origin in origins.items():
        alike[fingerprints[tensor]][origin] = tensor

    sizes = []
    for weights in own:
        others = (each for origin, each in alike[fingerprints[weights]].items() if origin != origins[weights])
        if (other := next((each for each in others if each.data_ptr() != weights.data_ptr()), None)) is not None:
            sizes.append(((weights == other).all() & weights.any()) * weights.nbytes)  # all zeros are alike
    size = sum(read_back(sizes))
    if size >= MIN_COPIED_SHARE * total:
        recorder.note(
            "second_copy",
            f"A second copy of {in_words(size)} of the model's weights is alive on its device; unless it is needed, "
            "load the model once, and `del` any state dict after loading it.",
            mib=size / 2**20,
        )


def _fingerprints(tensors: list[torch.Tensor]) -> dict[torch.Tensor, object]:
    """Reads the shape and a sample of the entries of each tensor, in one transfer for each type."""
    fingerprints: dict[torch.Tensor, object] = {}
    for alike in by_kind(tensors):
        parts = [each.detach().flatten()[:: each.numel() // FINGERPRINT_SIZE | 1].clone() for each in alike]
        entries = torch.cat(parts).cpu().view(torch.uint8).split([part.nbytes for part in parts])
        for tensor, part in zip(alike, entries, strict=True):
            fingerprints[tensor] = tensor.shape, tensor.dtype, part.numpy().tobytes()
    return fingerprints


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not torch._is_functional_tensor(tensor)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)
