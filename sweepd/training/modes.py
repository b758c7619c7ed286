"""Training and eval mode, and the layers for which the difference matters."""

import warnings

from torch import nn

_FLAT_BATCH_NORMS = (nn.BatchNorm1d, nn.LazyBatchNorm1d)


def enter_training_mode(model: nn.Module, *, accumulating: bool) -> None:
    """Parts of a training model that are in eval mode stay so, since that is how BatchNorm is frozen."""
    if not model.training:
        model.train()
    for name, module in model.named_modules():
        if not module.training and isinstance(module, nn.Dropout | nn.RNNBase):
            message = f"`{name}` is in eval mode, as loaded models are; call `model.train()` unless that is meant."
            warnings.warn(message, stacklevel=3)
            break
    if accumulating and _trains(model, nn.modules.batchnorm._BatchNorm):
        warnings.warn(
            "BatchNorm sees each batch alone, so accumulating is not the same as a larger batch.", stacklevel=3
        )


def needs_two_samples(model: nn.Module) -> bool:
    return _trains(model, *_FLAT_BATCH_NORMS)


def _trains(model: nn.Module, *kinds: type[nn.Module]) -> bool:
    return any(module.training and isinstance(module, kinds) for module in model.modules())
