"""Other forms of a few PyTorch functions, for where `vmap` runs the usual one wrongly or slowly."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout)
_PLACES_OF_DROPOUT_P = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}


class Overrides(TorchFunctionMode):
    """With `samples_innermost`, a linear layer's output is stored transposed, which halves a small MLP's time on a CPU.

    Its weight's gradient then needs no transposing, and a softmax over a few classes is vectorized across the samples.
    """

    def __init__(self, *, samples_innermost: bool) -> None:
        super().__init__()
        faster: dict[Any, Any] = {F.linear: _linear, F.cross_entropy: _cross_entropy} if samples_innermost else {}
        self._forms = {F.embedding: _embedding, **faster}

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        form = self._forms.get(function)
        result = form(*arguments, **options or {}) if form else None
        return function(*arguments, **options or {}) if result is None else result


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in _DROPOUTS:
            return arguments[0]
        if (place := _PLACES_OF_DROPOUT_P.get(function)) and place < len(arguments):
            arguments = *arguments[:place], 0.0, *arguments[place + 1 :]
        elif place:
            options = {**(options or {}), "dropout_p": 0.0}
        return function(*arguments, **options or {})


def _embedding(
    indices: torch.Tensor, weight: torch.Tensor, padding_idx: int | None, **options: Any
) -> torch.Tensor | None:
    """Where the members' indices differ, `vmap` would keep only the first member's padding from being trained."""
    if padding_idx is None:
        return None
    rows = F.embedding(indices, weight, **options)
    return torch.where((indices == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    if (input.ndim, weight.ndim) != (2, 2) or not (bias is None or bias.shape == weight.shape[:1]):
        return None
    product = torch.mm(weight, input.t())
    return (product if bias is None else product.add_(bias.unsqueeze(1))).t()


def _cross_entropy(input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor | None:
    """For class indices and the default options. `vmap` would run the usual one in Python, as a dozen operations."""
    is_usual = options.get("reduction") == "mean" and not options.get("label_smoothing")
    is_usual = is_usual and all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
    if not (is_usual and input.ndim == 2 and target.shape == input.shape[:1] and target.dtype == torch.int64):
        return None
    is_scored = target != options["ignore_index"]
    picked = input.t().log_softmax(0).gather(0, (target * is_scored).unsqueeze(0))
    return torch.where(is_scored, picked, 0).sum() / -torch.sum(is_scored)
