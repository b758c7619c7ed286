"""Sweeps and trials, drawn for a terminal. Users' text goes in as `Text`, so it is never read as markup."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from pydantic import BaseModel
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sweepd.protocol import SweepInfo, TrialInfo
from sweepd.spec import Constant
from sweepd.spec.load import LoadedSweep
from sweepd.text import brief, counted, printable, shortened

_STYLES = {
    **dict.fromkeys(["completed", "finished"], "green"),
    **dict.fromkeys(["running", "queued"], "cyan"),
    **dict.fromkeys(["pruned", "cancelled"], "dim"),
    **dict.fromkeys(["diverged", "oom", "paused"], "yellow"),
}
_UNREMARKABLE = ("completed", "pruned", "cancelled", "queued", "running", "paused")


def console(*, stderr: bool = False) -> Console:
    terminal = Console(stderr=stderr)
    return terminal if terminal.is_terminal else _Piped(stderr=stderr, width=100_000)


class _Piped(Console):
    """Wraps nothing, so that `grep` sees whole rows, and pads nothing."""

    def print(self, *objects: Any, **options: Any) -> None:
        with self.capture() as captured:
            super().print(*objects, **options)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=self.file, flush=True)


def plain(model: BaseModel) -> Any:
    """As the API sends it, with NaN as a string."""
    return json.loads(model.model_dump_json())


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def state(name: str, text: str | None = None) -> Text:
    return Text(text or name, _STYLES.get(name, "red"))


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{minutes} min" if minutes < 90 else f"{minutes / 60:.1f} h"


def progress(info: SweepInfo) -> str:
    left = "" if info.seconds_left is None else f", about {duration(max(info.seconds_left, 1))} left"
    return f"{info.ended_trials} of {counted(info.max_trials, 'trial')}{left}"


def outcomes(info: SweepInfo) -> Text:
    return Text(", ").join(state(name, f"{count} {name}") for name, count in info.counts.items())


def swept(info: SweepInfo) -> list[str]:
    return [name for name, parameter in info.spec.parameters.items() if not isinstance(parameter, Constant)]


def warnings(texts: Iterable[str]) -> list[Text]:
    return [line(f"Warning: {text}", "yellow") for text in texts]


def reading(loaded: LoadedSweep) -> RenderableType:
    """How a sweep file was understood."""
    spec, shipment = loaded.spec, loaded.shipment
    size = f" of {spec.grid_size:,} settings" if spec.grid_size else ""
    code = (
        f"{counted(len(shipment.files), 'file')}, {shipment.size / 1e3:,.0f} kB, from {shipment.folder}"
        if shipment
        else None
    )
    rows = [
        ("run", spec.run),
        ("code", code or spec.code or "none is shipped"),
        *(("data", f"{link} -> {target}") for link, target in spec.data.items()),
        ("metric", f"{spec.metric.goal} the {spec.metric.summary} {spec.metric.name}"),
        (
            "search",
            f"{spec.search}, {counted(spec.max_trials, 'trial')}{size}, pruner {spec.pruner}, seed {spec.seed}",
        ),
    ]
    parameters = [(name, shortened(parameter.describe(), 200)) for name, parameter in spec.parameters.items()]
    return Group(
        line(f"Sweep {spec.name}", "bold"),
        _pairs(rows),
        line("Parameters", "bold"),
        _pairs(parameters),
        *warnings(loaded.warnings),
    )


def sweep_table(infos: Sequence[SweepInfo]) -> RenderableType:
    if not infos:
        return line("There are no sweeps yet; start one with `sweepd run FILE`.")
    table = _table("id", "name", "state", "progress", "best", "started")
    for info in infos:
        value = f"{info.spec.metric.name} {brief(info.best.value)}" if info.best else ""
        started = f"{info.created_at.astimezone():%Y-%m-%d %H:%M}"
        table.add_row(info.id, line(info.name), state(info.state), progress(info), line(value), started)
    return table


def trial_table(info: SweepInfo, trials: Sequence[TrialInfo], *, reasons: bool) -> Table:
    """With `reasons`, a row may take several lines; without, exactly one."""
    names = swept(info)
    table = _table("trial", "state", "done", info.spec.metric.name, *names)
    for column in table.columns:
        column.no_wrap = not reasons
    if reasons:
        table.add_column("reason", min_width=20, overflow="fold")
    for trial in trials:
        is_best = info.best is not None and info.best.number == trial.number
        table.add_row(
            f"{trial.number}{' *' if is_best else ''}",
            state(trial.state),
            "" if trial.progress is None else f"{trial.progress:.0%}",
            "" if trial.value is None else brief(trial.value),
            *(line(shortened(brief(trial.params[name]), 40)) for name in names),
            *([line(trial.reason or "")] if reasons else []),
            style="bold" if is_best else "",
        )
    return table


def trial_line(info: SweepInfo, trial: TrialInfo) -> Text:
    value = "" if trial.value is None else f", {info.spec.metric.name} {brief(trial.value)}"
    settings = ", ".join(f"{name}={shortened(brief(trial.params[name]), 40)}" for name in swept(info))
    return line(f"trial {trial.number} {trial.state}{value} ({settings}){f': {trial.reason}' if trial.reason else ''}")


def best(info: SweepInfo, trial: TrialInfo) -> RenderableType:
    """The settings are YAML at full precision, ready to paste."""
    settings = yaml.safe_dump(trial.params, sort_keys=False, allow_unicode=True, width=10_000).splitlines()
    title = line(f"Best: trial {trial.number}, {info.spec.metric.name} {brief(trial.value)}", "bold green")
    others = [
        f"{name} {brief(value)}"
        for name, value in trial.metrics.items()
        if name.startswith("val_") and name != info.spec.metric.name
    ]
    title.append(line(f" ({', '.join(others[:4])})" if others else "", "not bold default"))
    return Group(title, *(line(f"  {setting}") for setting in settings))


def summary(info: SweepInfo, trials: Sequence[TrialInfo]) -> RenderableType:
    """How a sweep stands: its outcomes, one example of each kind of death, and the winner."""
    deaths: defaultdict[str, list[TrialInfo]] = defaultdict(list)
    for trial in trials:
        if trial.state not in _UNREMARKABLE:
            deaths[trial.state].append(trial)
    examples = [
        (state(name), f"trial {first.number}{f' and {len(rest)} more' if rest else ''}: {first.reason}")
        for name, (first, *rest) in deaths.items()
    ]
    return Group(
        Text.assemble(line(f"Sweep {info.name} ({info.id})", "bold"), " is ", state(info.state), f": {progress(info)}"),
        *([Text.assemble("Outcomes: ", outcomes(info))] if info.counts else []),
        *([_pairs(examples)] if examples else []),
        *warnings(info.warnings),
        *([line(info.reason, "bold")] if info.reason else []),
        *([best(info, info.best)] if info.best else []),
    )


def _table(*headers: str) -> Table:
    table = Table(box=None, header_style="bold", pad_edge=False)
    for header in headers:
        table.add_column(line(header), overflow="fold")
    return table


def _pairs(rows: Iterable[tuple[str | Text, str]]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for name, text in rows:
        grid.add_row(line(name) if isinstance(name, str) else name, line(text))
    return Padding(grid, (0, 0, 0, 2), expand=False)
