"""A table of trials that fits any width without cutting a number.

Long headings are shortened first. Then the last parameters, and the reason, move to lines of their own
below the row; or, where each trial may have just one line, are left out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from sweepd.cli import views
from sweepd.protocol import SweepInfo, TrialInfo
from sweepd.text import brief, shortened

GAP = 2
SHORT_HEADING = 9
LEAST_REASON = 20
FIXED_COLUMNS = 4


@dataclass(frozen=True)
class TrialTable:
    info: SweepInfo
    trials: Sequence[TrialInfo]
    one_line_each: bool = False

    def __rich_console__(self, _console: Console, options: ConsoleOptions) -> RenderResult:
        names = ["trial", "state", "done", self.info.spec.metric.name, *views.swept(self.info)]
        rows = [self._cells(trial) for trial in self.trials]
        headings = [views.line(name) for name in names]
        if sum(_widths([headings, *rows])) > options.max_width:
            headings = [views.line(shortened(name, SHORT_HEADING)) for name in names]
        widths = _widths([headings, *rows])
        fitting = max(sum(end - GAP <= options.max_width for end in accumulate(widths)), FIXED_COLUMNS)
        widths = widths[:fitting]
        room = options.max_width - sum(widths)
        longest = max((views.line(trial.reason or "").cell_len for trial in self.trials), default=0)
        inline = longest > 0 and room >= (LEAST_REASON if self.one_line_each else longest)

        yield _row(headings, widths, Text("reason" if inline else ""), "bold")
        for trial, cells in zip(self.trials, rows, strict=True):
            reason = views.line(trial.reason or "", "dim")
            yield _row(cells, widths, reason if inline else Text(), "bold" if self._is_best(trial) else "")
            if not self.one_line_each:
                rest = zip(names[fitting:], cells[fitting:], strict=True)
                settings = Text(", ").join(views.line(f"{name}=") + cell for name, cell in rest)
                notes = (views.line(f"Note: {note.message}", "dim") for note in trial.notes)
                yield from _indented(widths[0], settings, Text() if inline else reason, *notes)

    def _is_best(self, trial: TrialInfo) -> bool:
        return self.info.best is not None and self.info.best.number == trial.number

    def _cells(self, trial: TrialInfo) -> list[Text]:
        return [
            Text(f"{trial.number}{' *' if self._is_best(trial) else ''}"),
            views.state(trial.state),
            Text("" if trial.progress is None else f"{trial.progress:.0%}"),
            Text("" if trial.value is None else brief(trial.value)),
            *(views.line(views.setting(trial, name)) for name in views.swept(self.info)),
        ]


def _widths(rows: Sequence[Sequence[Text]]) -> list[int]:
    return [max(cell.cell_len for cell in column) + GAP for column in zip(*rows, strict=True)]


def _row(cells: Sequence[Text], widths: Sequence[int], reason: Text, style: str) -> Text:
    padded = (cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=False))
    row = Text.assemble(*padded, reason, style=style, no_wrap=True, overflow="ellipsis")
    row.rstrip()
    return row


def _indented(indent: int, *texts: Text) -> Iterator[Padding]:
    return (Padding(text, (0, 0, 0, indent), expand=False) for text in texts if text)
