"""Turns whatever people have into batches that can be loaded again, and in smaller pieces."""

from sweepd.training.data.batch import WHOLE, Batch, Collate, Cut, Piece, Source
from sweepd.training.data.opening import Loading, open_source

__all__ = ["WHOLE", "Batch", "Collate", "Cut", "Loading", "Piece", "Source", "open_source"]
