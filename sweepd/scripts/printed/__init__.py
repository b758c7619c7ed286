"""Reads metrics from what a script prints, and says where it is in doubt.

`lines` makes lines of the output, and `progress` finds their counters. `fields` names each number by the words beside
it, and `scanner` by the headings and table headers above. `names` compares a name with the sweep's metric, and
`candidates` chooses among the `series` that fit it. `doubts` keeps what was not read, and `reader` joins these.

Every mention of the metric near a number ends in one of three ways: it is read, it is understood as something else,
or it becomes a doubt. `fields.unaccounted` and `Candidates.doubts` see to that, whatever the parser fails to follow.
"""

from sweepd.hook.names import gist
from sweepd.scripts.printed.candidates import Score
from sweepd.scripts.printed.doubts import Doubt
from sweepd.scripts.printed.names import numbers_in
from sweepd.scripts.printed.reader import PrintedMetrics, Reading

__all__ = ["Doubt", "PrintedMetrics", "Reading", "Score", "gist", "numbers_in"]
