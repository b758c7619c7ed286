"""The progress bar of a training that runs alone."""

import sys
from collections.abc import Generator, Iterable
from typing import Any

from sweepd.training.journal import Journal
from sweepd.training.plan import Window

LIVE_SECONDS = 0.2
LOGGED_SECONDS = 30  # between drawings that go to a file


def with_progress_bar(windows: Iterable[Window], total: int | None, journal: Journal) -> Generator[Window, None, None]:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no thread, since loader workers are forked

        @property
        def format_dict(self) -> Any:
            shown = [name for name in ("loss", "val_loss") if name in journal.latest]
            return {**super().format_dict, "postfix": ", ".join(f"{name} {journal.latest[name]:.4g}" for name in shown)}

    is_live = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    yield from Bar(windows, total=total, mininterval=LIVE_SECONDS if is_live else LOGGED_SECONDS, miniters=1)
