"""A sweep's definition: what may be written, how it is read, and the explicit form that is stored."""

from sweepd.spec.model import ARCHIVE_ID, Metric, SweepSpec
from sweepd.spec.parameters import Choice, Constant, Parameter, Range

__all__ = ["ARCHIVE_ID", "Choice", "Constant", "Metric", "Parameter", "Range", "SweepSpec"]
