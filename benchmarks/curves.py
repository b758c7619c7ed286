"""Tables of recorded loss curves.

A table is gzipped JSON: `{"name", "parameters", "rows": [{"params", "curve"}]}`. `parameters` is as in a sweep file,
and a curve has the validation loss after equal amounts of training, or null where that was not finite. The rows of
record.py also have the `seconds` of a full training, and two more curves: `previews`, for averaged weights, and
`train`, the training loss.
"""

import gzip
import json
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sweepd import SweepSpec
from sweepd_api.search.model import Cube, fit_scales, normal_ranks


class Row(NamedTuple):
    curve: list[float]
    previews: list[float | None]
    train_losses: list[float | None]
    seconds: float


class Table:
    """Answers any configuration with the curve of the nearest row."""

    def __init__(self, path, typical_seconds=None):
        """With `typical_seconds`, all trainings are stretched so that the middle one takes that long."""
        raw = Path(path).read_bytes()
        data = json.loads(gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw)
        self.name, self.parameters, rows = data["name"], data["parameters"], data["rows"]
        self.curves = np.array([row["curve"] for row in rows], dtype=float)
        self.points, self.finals = self.curves.shape[1], np.nan_to_num(self.curves[:, -1], nan=math.inf)
        self.is_timed = "seconds" in rows[0]
        self._others = [[row.get(name, [None] * self.points) for name in ("previews", "train")] for row in rows]
        self._cube = Cube(self.spec().space)
        self._places = self._place([row["params"] for row in rows])
        self._weights, self._log_seconds = 1, np.zeros(self._places.shape[1] + 1)
        if self.is_timed:  # these have few rows, so "nearest" goes by the hyperparameters that matter
            self._weights = np.exp(-fit_scales(self._places, normal_ranks(self.finals), 30)[0][:-2])
            survived, seconds = np.isfinite(self.finals), np.array([row["seconds"] for row in rows])
            terms = np.insert(self._places, 0, 1, axis=1)
            self._log_seconds = np.linalg.lstsq(terms[survived], np.log(seconds[survived]))[0]
        self.typical_seconds = math.exp(self._log_seconds[0] + self._log_seconds[1:].sum() / 2)
        if typical_seconds:
            self._log_seconds[0] += math.log(typical_seconds / self.typical_seconds)
            self.typical_seconds = typical_seconds

    @property
    def family(self):
        """Tables that search the same parameters."""
        return ", ".join(self.parameters) if len(self.parameters) <= 3 else f"{len(self.parameters)} parameters"

    def spec(self, **keys):
        return SweepSpec(run="table:curve", parameters=self.parameters, **keys)

    def row(self, params):
        place = self._place([params])[0]
        nearest = np.linalg.norm((self._places - place) * self._weights, axis=1).argmin()
        seconds = math.exp(self._log_seconds[0] + self._log_seconds[1:] @ place)
        return Row(self.curves[nearest].tolist(), *self._others[nearest], seconds)

    def seeds(self, count):
        """Each table has its own, or related tables would all be searched from the same first points."""
        return [zlib.crc32(self.name.encode()) % 40_000 + each for each in range(count)]

    def percentile(self, loss):
        """Of the table's final losses, the share that is lower. 100 stands for no result."""
        return 100.0 if math.isinf(loss) else 100 * int(np.count_nonzero(self.finals < loss)) / len(self.finals)

    def regret(self, loss, best=None):
        """No result counts as the median of the evenly spread rows, which an untuned training would get."""
        return math.log(min(loss, np.median(self.finals[: len(self.finals) // 3])) / (best or self.finals.min()))

    def _place(self, configurations):
        positions = self._cube.positions(configurations)
        return self._cube.features(positions) if self.is_timed else positions


def compare(regrets, peer):
    """The geometric mean of the ratios of mean regrets, with its standard error over the seeds, and the wins.

    `regrets` is by task, by budget, by seed, and then has sweepd's regret first and the other one at `peer`.
    """
    regrets = np.array(regrets)
    pairs, (tasks, _, seeds, _) = regrets[..., [0, peer]], regrets.shape

    def log_ratio(chosen):
        means = np.maximum(chosen.mean(axis=2), 1e-4)  # both may have found the best loss known
        return np.log(means[..., 0] / means[..., 1]).mean()

    draws = np.random.default_rng(0).integers(seeds, size=(500, tasks, 1, seeds, 1))
    error = (
        np.std([log_ratio(np.take_along_axis(pairs, each, axis=2)) for each in draws])
        * (seeds / max(seeds - 1, 1)) ** 0.5
    )
    ratio, wins = math.exp(log_ratio(pairs)), np.count_nonzero(pairs[..., 0] < pairs[..., 1])
    spread = f" ± {ratio * error:.2f}" if seeds > 1 else ""
    return f"{ratio:.2f}{spread} ({wins:,} wins in {pairs[..., 0].size:,})"
