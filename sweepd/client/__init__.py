"""The Python client: `Client`, and the `Sweep` that it returns."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from pydantic import RootModel

from sweepd import filesystem
from sweepd.client import exports
from sweepd.client.comparison import Comparison, compare
from sweepd.client.results import TrialResult, TrialResults, sweep_html
from sweepd.connection import Connection
from sweepd.errors import InputError, Refused, SpecError, SweepdError, Unavailable
from sweepd.metadata import checked
from sweepd.protocol import CodeReceipt, Event, Page, Resumption, SweepInfo, TrialInfo, TrialState, WorkerInfo
from sweepd.protocol.report import SweepReport
from sweepd.protocol.sweeps import NewFork, NewReplay, NewTrial, Storage
from sweepd.settings import Settings
from sweepd.spec.values import PlainData, plain_data
from sweepd.text import did_you_mean

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    # Loaded when they are needed, since reading results should be quick.
    from sweepd.shipping import Shipment
    from sweepd.spec.load import LoadedSweep, Source

OUTAGE_SECONDS = 120  # how long `wait` tolerates an unreachable server; a guess at a slow restart

_Changes = RootModel[dict[str, PlainData]]


class Client:
    """Submits sweeps to a server, and reads their results.

    With no `url`, the client uses `SWEEPD_SERVER`, or the server that is running on this machine, or else reads the
    local database directly. `token`, `db` and `home` override `SWEEPD_TOKEN`, `SWEEPD_DB` and `SWEEPD_HOME`. The home
    folder's own server needs no token to be given.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        db: str | None = None,
        home: str | os.PathLike[str] | None = None,
    ) -> None:
        self._settings = Settings.load(server=url, token=token, db=db, home=home)
        self._connection = Connection.open(self._settings)

    def submit(self, sweep: "Source") -> "Sweep":
        """Send a sweep and its code to the server, and return at once. A mistake in the sweep raises `SpecError`.

        `sweep` is a sweep file's path, a dict or a `SweepSpec`. In the last two, paths are relative to the current
        folder, which is sent as the code if it holds what the sweep runs.
        """
        from sweepd.spec.load import load_sweep

        loaded = load_sweep(sweep, home=self._settings.home)
        for warning in loaded.warnings:
            warnings.warn(warning, stacklevel=2)
        return self._submit(loaded)

    def import_study(self, study: Any, name: str | None = None) -> "Sweep":
        """Store an Optuna study as a finished sweep, to look at or to name as a `warm_start`, and return that.

        `study` is the study, or its storage: a database's URL, an SQLite file or a journal file. `name` chooses among
        several studies there.
        """
        from sweepd.client import studies

        opened = studies.open_study(os.fspath(study), name) if isinstance(study, str | os.PathLike) else study
        return Sweep(self, self._connection.post(SweepInfo, "/sweeps/import", studies.as_import(opened)))

    def sweep(self, id_or_name: str | None = None) -> "Sweep":
        """Return the sweep with this id, or the newest with this name. By default, return the newest of all."""
        if id_or_name and id_or_name.isalnum():
            try:
                return Sweep(self, self._connection.get(SweepInfo, f"/sweeps/{quote(id_or_name)}"))
            except Refused as error:
                if error.status != 404:
                    raise
        for sweep in self._newest(name=id_or_name, limit=1):
            return sweep
        if id_or_name is None:
            raise InputError("There are no sweeps yet; start one with `sweepd run FILE`.")
        recent = self._connection.get(Page[SweepInfo], "/sweeps").items
        known = [word for sweep in recent for word in (sweep.id, sweep.name)]
        raise InputError(
            f"There is no sweep `{id_or_name}`{did_you_mean(id_or_name, known)} `sweepd status` lists them."
        )

    def sweeps(self, *, tags: str | Sequence[str] = (), search: str | None = None) -> list["Sweep"]:
        """Return the sweeps, newest first. `search` finds words in their names, descriptions, tags and notes."""
        return list(self._newest(**_query(tags, search)))

    def compare(self, *sweeps: "Sweep | str") -> Comparison:
        """Set two or more sweeps, or their ids or names, side by side. Print the result, or read its `rows`."""
        if len(sweeps) < 2:
            raise InputError("Name two or more sweeps to compare.")
        return compare([each.status() if isinstance(each, Sweep) else self.sweep(each)._info for each in sweeps])

    def workers(self) -> list[WorkerInfo]:
        """Return the workers seen in the last day, with what each is doing or why it is set aside."""
        return list(self._connection.pages(Page[WorkerInfo], "/workers"))

    def close(self) -> None:
        """Close the connection. A client that is used in a `with` block closes itself."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, loaded: "LoadedSweep", source: str | None = None) -> "Sweep":
        if self._connection.url is None:
            raise InputError(
                "No server is set or running, so nothing would run the sweep. Start `sweepd serve`, set "
                "SWEEPD_SERVER, or do everything on this machine with `sweepd run FILE`."
            )
        spec = loaded.spec
        if loaded.shipment:
            spec = spec.model_copy(update={"code": self._ship(loaded.shipment)})
        return Sweep(self, self._connection.post(SweepInfo, "/sweeps", spec, source=source))

    def _ship(self, shipment: "Shipment") -> str:
        return self._connection.post(CodeReceipt, "/code", shipment.pack()).id

    def _newest(self, **query: object) -> Iterator["Sweep"]:
        return (Sweep(self, info) for info in self._connection.pages(Page[SweepInfo], "/sweeps", None, **query))


class Sweep:
    """A sweep on the server, with its `id` and `name`. Every method, and `state`, reads from the server again."""

    def __init__(self, client: Client, info: SweepInfo) -> None:
        self.id = info.id
        self.name = info.name
        self._client = client
        self._connection = client._connection
        self._path = f"/sweeps/{info.id}"
        self._info = info  # as last seen

    def __repr__(self) -> str:
        return f"Sweep(id={self.id!r}, name={self.name!r})"

    def _repr_html_(self) -> str:
        return sweep_html(self.status(), self.trials())

    @property
    def state(self) -> str:
        """The sweep's state: `running`, `paused`, `finished`, `failed` or `cancelled`."""
        return self.status().state

    def status(self) -> SweepInfo:
        """Return the sweep's state, best trial, count of trials in each state, time left and warnings."""
        self._info = self._connection.get(SweepInfo, self._path)
        return self._info

    def wait(self, timeout: float | None = None) -> Self:
        """Wait until the sweep has finished or been cancelled, and return it.

        Raises `SweepdError` if the sweep is paused or has failed, and `TimeoutError` after `timeout` seconds.
        """
        started = last_answer = time.monotonic()
        while True:
            try:
                info = self.status()
            except Unavailable:
                if time.monotonic() - last_answer > OUTAGE_SECONDS:
                    raise
            else:
                last_answer = time.monotonic()
                if info.state in ("finished", "cancelled"):
                    return self
                if info.state == "paused":
                    why = f" {info.reason}" if info.paused_itself else ""
                    raise SweepdError(f"Sweep {self.id} is paused; `sweepd resume` carries it on.{why}")
                if info.state == "failed":
                    raise SweepdError(f"Sweep {self.id} failed. {info.reason}")
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"Sweep {self.id} has not ended after {timeout:g} s.")
            time.sleep(min(0.1 + waited / 50, 2))

    def best(self) -> TrialResult:
        """Return the best completed trial. If there is none, raise a `SweepdError` that says why.

        With `repeat`, it is a run of the best configuration, and its `value` is their mean. With several objectives
        there is no one best, so call `pareto`.
        """
        info = self.status()
        if info.spec.metric.others:
            raise InputError(f"Sweep {self.id} has several objectives, and so no one best trial; call `pareto()`.")
        if info.best is None:
            raise SweepdError(f"Sweep {self.id} has no best trial. {info.reason}")
        return self._result(info.best)

    def pareto(self) -> list[TrialResult]:
        """Return the trials that no other matches in every objective, in the order of the first objective."""
        info = self.status()
        if not info.front:
            return TrialResults([self._result(info.best)] if info.best else [])
        completed = {trial.number: trial for trial in self.trials("completed")}
        return TrialResults(completed[number] for number in info.front)

    def trials(
        self, state: TrialState | None = None, *, tags: str | Sequence[str] = (), search: str | None = None
    ) -> list[TrialResult]:
        """Return the trials in order of their numbers, or only those in `state`, with `tags` or with those words."""
        return TrialResults(map(self._result, self._trials(state=state, **_query(tags, search))))

    def trial(self, number: int) -> TrialResult:
        """Return one trial. Numbers start at 0."""
        return self._result(self._connection.get(TrialInfo, f"{self._path}/trials/{number}"))

    def report(self) -> SweepReport:
        """Return the analysis that `sweepd report` prints. Read its fields, or call `text()` or `markdown()`."""
        return self._connection.get(SweepReport, f"{self._path}/report")

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return a pandas table with a row for each trial. Its columns include `params.NAME` and `metrics.NAME`."""
        trials = self.trials()
        return _data_frame([exports.row(trial) for trial in trials], exports.columns(self.status(), trials))

    def curves(self, *names: str) -> "pandas.DataFrame":
        """Return all trials' curves of these metrics, or of the sweep's, as a pandas table.

        Its columns are `trial`, `state`, `name`, `step` and `value`, with a row for each point.
        """
        trials = self.trials()
        reported = {name for trial in trials for name in trial.metrics}
        for name in sorted({*names} - reported):
            raise InputError(f"No trial has reported `{name}`{did_you_mean(name, reported)}")
        wanted = dict.fromkeys(names or [self._info.spec.metric.name])
        curves = ((trial, name) for trial in trials for name in wanted if name in trial.metrics)
        rows = [(trial.number, trial.state, name, *point) for trial, name in curves for point in trial.curve(name)]
        return _data_frame(rows, ["trial", "state", "name", "step", "value"])

    def plot(self, name: str | None = None) -> "Figure":
        """Return a Matplotlib figure of the curves of a metric, the best value so far, and each hyperparameter.

        With several objectives it also has the Pareto front. By default, the curves are of the sweep's metric.
        """
        from sweepd.client.plots import overview

        return overview(self.status(), self.trials(), name)

    def export(self, path: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Write the trials to a new file as `csv`, `json` or `optuna` (.db). By default, the suffix decides.

        With `format="mlflow"` the file is a tracking store, and with `format="tensorboard"` the path is a new folder.
        """
        target = Path(path).expanduser()
        exports.write(self.status(), self.trials(), target, exports.choose_format(format, target))

    def edit(self, **changes: Any) -> None:
        """Change `parameters`, `constraints`, `search`, `budget`, `concurrency`, `fuse`, `priority` or `confirm`.

        Values are written as in a sweep file, such as `parameters={"lr": {"max": 10}}`, and `budget={"trials": "+20"}`
        adds to the budget. Other keys and all trials are kept. A finished sweep runs again if there is more to do.
        """
        from sweepd.spec.editing import edited, with_totals

        changes = with_totals(changes, spec := self.status().spec)
        edited(spec, changes)  # so that a mistake is a `SpecError`
        answer = self._connection.request("PATCH", self._path, _Changes(changes))
        self._info = self._connection.parse(SweepInfo, answer)

    def annotate(
        self, *, description: str | None = None, tags: Sequence[str] | None = None, notes: str | None = None
    ) -> None:
        """Replace the sweep's description, tags or notes. They come back in `status().spec`."""
        if changes := checked({"description": description, "tags": tags, "notes": notes}).model_dump(
            exclude_unset=True
        ):
            self.edit(**changes)

    def cancel(self) -> None:
        """End the sweep and its running trials for good. The results so far are kept."""
        self._steer("cancel")

    def pause(self) -> None:
        """Pause the sweep, so that no new trial starts. The running trials go on."""
        self._steer("pause")

    def resume(self, *, code: str | os.PathLike[str] | None = None) -> None:
        """Continue a paused sweep. `code` names a sweep file or folder with corrected code for the remaining trials."""
        from sweepd.spec.load import corrected_code

        shipment = (
            None if code is None else corrected_code(Path(code), self._info.spec, home=self._client._settings.home)
        )
        self._steer("resume", Resumption(code=shipment and self._client._ship(shipment)))

    def retry(self, number: int) -> TrialResult:
        """Queue and return a new trial with the hyperparameters of an ended one. It may go beyond the budget."""
        return self._result(self._connection.post(TrialInfo, f"{self._path}/trials/{number}/retry"))

    def add(self, params: Mapping[str, Any] | None = None, /, **named: Any) -> TrialResult:
        """Queue and return a trial with these hyperparameters. It goes beyond the budget, and may leave the ranges.

        Any that are left out are the best trial's, or the middle of their ranges if there is no best trial yet.
        """
        from sweepd.spec.editing import by_hand

        given, info = _plain({**(params or {}), **named}), self.status()
        by_hand(info.spec, given, info.best.params if info.best else {})  # so that a mistake is a `SpecError`
        return self._result(self._connection.post(TrialInfo, f"{self._path}/trials", NewTrial(params=given)))

    def fork(
        self,
        trial: "int | TrialResult",
        params: Mapping[str, Any] | None = None,
        /,
        *,
        fresh: bool = False,
        **named: Any,
    ) -> TrialResult:
        """Queue and return a trial that goes on from another's last checkpoint, with these hyperparameters changed.

        It goes beyond the budget. A length such as `epochs=10` counts from the parent's start. With `fresh`, the trial
        trains from scratch and needs no checkpoint.
        """
        from sweepd.spec.editing import by_hand

        given, parent = _plain({**(params or {}), **named}), self.trial(_number_of(trial))
        by_hand(self.status().spec, given, parent.params, inherits=True)  # so that a mistake is a `SpecError`
        return self._result(
            self._connection.post(TrialInfo, f"{parent._path}/fork", NewFork(params=given, fresh=fresh))
        )

    def replay(self, trial: "int | TrialResult", *, seed: int | None = None) -> TrialResult:
        """Train a population member's schedule from scratch, and return its first stage. Later stages are forks."""
        if seed is not None and not 0 <= seed < 2**32:
            raise InputError("`seed` must be from 0 to 2**32 - 1.")
        path = f"{self._path}/trials/{_number_of(trial)}/replay"
        return self._result(self._connection.post(TrialInfo, path, NewReplay(seed=seed)))

    def storage(self, keep: int = 3) -> Storage:
        """Return the bytes that `clean(keep)` would leave and remove on the server, and whose they are."""
        return self._connection.get(Storage, f"{self._path}/storage", keep=keep)

    def clean(self, keep: int = 3) -> Storage:
        """Remove for good what all ended trials but the best `keep` have stored, and this machine's copies of it."""
        removed = self._connection.parse(
            Storage, self._connection.request("DELETE", f"{self._path}/storage", keep=keep)
        )
        for number in removed.trials:
            filesystem.remove(self._client._settings.trial_folder(self.id, number))
        return removed

    def delete(self) -> None:
        """Delete a paused or ended sweep for good, with its trials and files, including this machine's copies."""
        try:
            self._connection.request("DELETE", self._path)
        except Refused as error:
            if error.status != 404:  # a retried request finds the sweep gone
                raise
        filesystem.remove(self._client._settings.trial_folder(self.id, 0).parent)

    def events(self) -> list[Event]:
        """Return the history of the sweep and its trials, oldest first."""
        return list(self._connection.pages(Page[Event], f"{self._path}/events"))

    def _steer(self, action: str, body: Resumption | None = None) -> None:
        self._info = self._connection.post(SweepInfo, f"{self._path}/{action}", body)

    def _trials(self, after: int | None = None, state: TrialState | None = None, **query: Any) -> Iterator[TrialInfo]:
        return self._connection.pages(Page[TrialInfo], f"{self._path}/trials", after, state=state, limit=1000, **query)

    def _result(self, info: TrialInfo) -> TrialResult:
        result = TrialResult(**dict(info))
        result._sweep, result._metric = self, self._info.spec.metric.name
        return result


def _number_of(trial: int | TrialInfo) -> int:
    return trial.number if isinstance(trial, TrialInfo) else trial


def _plain(params: Mapping[str, Any]) -> Any:
    try:
        return plain_data(params)
    except ValueError as error:
        raise SpecError(f"params: {error}") from None


def _query(tags: str | Sequence[str], search: str | None) -> dict[str, Any]:
    return {"tag": checked({"tags": tags}).tags or None, "search": search}


def _data_frame(rows: list[Any], columns: list[str]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise InputError("A data frame needs pandas; run `pip install pandas`.") from None
    return pandas.DataFrame(rows, columns=columns)
