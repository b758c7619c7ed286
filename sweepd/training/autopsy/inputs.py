"""Finds the sample and the field that a batch's NaN is in."""

from typing import Any, NamedTuple

import torch

from sweepd.findings import Diagnosis
from sweepd.training.data import Piece
from sweepd.training.data.structure import leaves, tensors
from sweepd.training.feeder import indices

HUGE = 1e15  # its square is about to overflow


class BadInput(NamedTuple):
    field: str
    value: float
    samples: list[Any]  # empty if the field has no row for each sample

    def __str__(self) -> str:
        others = f" (and {len(self.samples) - 1:,} more)" if self.samples[1:] else ""
        where = f"sample {self.samples[0]}{others}" if self.samples else "the batch"
        return f"{where} has {'NaN' if self.value != self.value else f'{self.value:.3g}'} in `{self.field}`"

    def diagnosis(self) -> Diagnosis:
        return Diagnosis(
            "bad_input",
            str(self),
            "repair or drop such samples, and check how they are normalised",
            {
                "sample": next(iter(self.samples), None),
                "samples": self.samples,
                "field": self.field,
                "value": self.value,
            },
        )


def find_bad_input(piece: Piece) -> BadInput | None:
    """NaN is looked for first, since a mask may hold infinities and huge values on purpose."""
    fields = [
        (path, each) for path, each in _fields(piece.data) if each.is_floating_point() and each.layout == torch.strided
    ]
    for is_bad in (torch.isnan, torch.isinf, lambda tensor: tensor.double().abs() > HUGE):
        for path, tensor in fields:
            if (bad := is_bad(tensor)).any():
                has_rows = tensor.ndim > 0 and len(tensor) == piece.size
                rows = bad.reshape(piece.size, -1).any(1).nonzero().flatten().tolist() if has_rows else []
                return BadInput(path, tensor[bad][0].item(), [indices(piece.samples)[row] for row in rows])
    return None


def _fields(batch: Any) -> list[tuple[str, torch.Tensor]]:
    """With those inside a packed sequence, or an object of the user's own."""
    inner = {
        f"{path}.{name}": value
        for path, leaf in leaves(batch)
        if not isinstance(leaf, torch.Tensor)
        for name, value in (leaf._asdict() if hasattr(leaf, "_asdict") else getattr(leaf, "__dict__", {})).items()
    }
    return tensors(batch) + [(path, value) for path, value in inner.items() if isinstance(value, torch.Tensor)]
