"""The training core. It works alone, and knows of a sweep only through a listener."""

from sweepd.training.loop import fit

__all__ = ["fit"]
