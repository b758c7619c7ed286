"""Finds a second copy of the model's weights, left by loading it twice or by a state dict that was kept."""

import gc
import re
from collections import defaultdict

import torch
from torch import nn

from sweepd.text import in_words
from sweepd.training.history import Notebook

LEAST_BYTES = 2**20  # below this, a copy costs less than the search
LEAST_SHARE = 0.4


def note_second_copy(model: nn.Module, notebook: Notebook) -> None:
    own: dict[torch.Tensor, str] = {
        each: name for name, each in model.named_parameters() if type(each) is nn.Parameter and each.ndim > 1
    }
    total = sum(each.nbytes for each in own)
    if total < LEAST_BYTES:
        return
    alike: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
    for tensor in gc.get_referrers(torch.Tensor, nn.Parameter):
        if type(tensor) in (torch.Tensor, nn.Parameter) and _is_plain(tensor):
            alike[tensor.shape, tensor.dtype, tensor.device].append(tensor)

    def is_copy(weights: torch.Tensor, other: torch.Tensor) -> bool:
        if other in own and _unnumbered(own[other]) == _unnumbered(own[weights]):
            return False  # the layers of a stack often start out equal
        return (
            other.data_ptr() != weights.data_ptr()
            and torch.equal(weights[:1], other[:1])
            and torch.equal(weights, other)
        )

    copied = [each for each in own if any(is_copy(each, other) for other in alike[each.shape, each.dtype, each.device])]
    size = sum(each.nbytes for each in copied if each.any())  # all zeros are alike
    if size >= LEAST_SHARE * total:
        notebook.note(
            "second_copy",
            f"A second copy of {in_words(size)} of the model's weights is alive on its device; unless it is needed, "
            "load the model once, and `del` any state dict after loading it.",
            mib=size / 2**20,
        )


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not torch._is_functional_tensor(tensor)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)
