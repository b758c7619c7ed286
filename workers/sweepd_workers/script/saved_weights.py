"""Of the weights that a plain script saved or loaded, finds those that earned its score."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from sweepd.hook import channel, weights
from sweepd.spec import Metric

RECENT_COPIES = 3  # are kept in case their score is still to be printed
MOST_SCORES = 1_000


class Moment(NamedTuple):
    """A stretch in which a process's weights did not change."""

    pid: int
    changes: int

    @property
    def is_known(self) -> bool:
        """With no torch optimizer at work, the hook cannot see the weights change."""
        return self.changes > channel.UNTRAINED


class _Copy(NamedTuple):
    path: Path
    file_name: str | None  # None for weights that were loaded
    moment: Moment


class _Score(NamedTuple):
    value: float
    when: str


class SavedWeights:
    def __init__(self, metric: Metric) -> None:
        self.trainings = 1  # each has an optimizer of its own
        self._metric = metric
        self._reports = 0
        self._copies: list[_Copy] = []
        self._scores: dict[Moment, _Score] = {}

    def hear_copy(self, path: Path, file_name: str | None, moment: Moment) -> None:
        self._copies.append(_Copy(path, file_name, moment))
        scored = [each for each in self._copies if each.moment in self._scores]
        best = min(scored, key=lambda each: self._metric.cost(self._scores[each.moment].value), default=None)
        last_saved = [each for each in self._copies if each.file_name][-1:]
        wanted = {*self._copies[-RECENT_COPIES:], *scored[-1:], *last_saved, best}
        for each in set(self._copies) - wanted:
            each.path.unlink(missing_ok=True)
        self._copies = [each for each in self._copies if each in wanted]

    def hear_score(self, value: float, moment: Moment, when: str) -> None:
        """The first at a moment stands, since a second is a mean over folds, or is on other data."""
        self._reports += 1
        is_of_one_training = self._reports >= self.trainings
        if moment.is_known and is_of_one_training and math.isfinite(value):
            self._scores.setdefault(moment, _Score(value, when))
        if len(self._scores) > MOST_SCORES:
            wanted = {moment, *(each.moment for each in self._copies)}
            self._scores = {key: score for key, score in self._scores.items() if key in wanted}

    def ends_restored(self, value: float) -> bool:
        """Whether it loaded weights after its last score, which was not its best."""
        last = self._copies[-1].moment if self._copies else None
        was_loaded = any(each.moment == last and each.file_name is None for each in self._copies)
        was_beaten = any(self._metric.cost(each.value) < self._metric.cost(value) for each in self._scores.values())
        return was_loaded and was_beaten and last not in self._scores

    def keep(self, value: float, folder: Path) -> None:
        """Fills `folder` as a `WeightsKeeper` would, unless a framework's has done so."""
        earners = [each for each in self._copies if self._scores.get(each.moment, (None,))[0] == value]
        saved = [each for each in self._copies if each.file_name]
        if folder.exists() or not (earners or saved):
            return
        chosen = max(reversed(earners or saved), key=lambda each: each.file_name is not None)
        score = self._scores.get(chosen.moment)
        origin = f"the script's `{chosen.file_name}`" if chosen.file_name else "the model that the script restored"
        folder.mkdir()
        chosen.path.rename(folder / weights.WEIGHTS)
        about = {"value": score and score.value, "moment": f"{origin}, {score.when if score else self._after(chosen)}"}
        (folder / weights.ABOUT).write_text(json.dumps(about))

    def _after(self, copy: _Copy) -> str:
        is_later = any(each.pid == copy.moment.pid and each < copy.moment for each in self._scores)
        return "saved after the weights had changed since a score" if is_later else "as it was last saved"
