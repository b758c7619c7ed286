"""Says why a training died."""

from sweepd.training.autopsy.causes import Causes
from sweepd.training.autopsy.examiner import Examiner

__all__ = ["Causes", "Examiner"]
