"""How far a training has come, when all that it gives is its reports."""


class Progress:
    """The position is the reported epoch, or else the count of the metric's reports. It adds up over folds."""

    def __init__(self) -> None:
        self.position = 0.0
        self.reports = 0  # of the metric, less a baseline
        self.has_baseline = False  # the metric's first report was of the untrained model
        self.restarts = 0  # the times that the metric's epoch or step began again
        self.ends_in_a_run = False  # its last report had an epoch or a step, unlike a closing mean
        self._epoch_offset: float | None = None
        self._first: float | None = None  # the epoch or step of the metric's first report
        self._last = 0.0

    def advance(self, *, has_metric: bool, epoch: float | None, step: int | None, is_untrained: bool) -> float:
        """`is_untrained` says that no training has been done, as far as the caller can tell."""
        if epoch is not None and self._epoch_offset is None:
            self._epoch_offset = float(epoch == 0)
        if has_metric:
            self._count(epoch, step, is_untrained)
        if epoch is not None:
            self.position = max(self.position, epoch + (self._epoch_offset or 0))
        elif self._epoch_offset is None:
            self.position = self.reports + (not has_metric)  # other metrics belong to the stretch that is under way
        return self.position

    def _count(self, epoch: float | None, step: int | None, is_untrained: bool) -> None:
        mark = step if epoch is None else epoch
        if is_untrained and not (self.reports or self.has_baseline):
            self.has_baseline, self.position = True, 0
            self._epoch_offset = None if epoch is None else -epoch
        else:
            if self.has_baseline and (self.reports, epoch, step) == (0, None, 1):  # its steps count epochs from 0
                self.has_baseline, self.reports = False, 1
            self.reports += 1
        self.ends_in_a_run = mark is not None
        if mark is None:
            return
        if self._first is None:
            self._first = mark
        elif mark <= self._first < self._last:
            self.restarts += 1
            if epoch is not None:
                self._epoch_offset = self.position + 1 - epoch
        self._last = mark


def restarted_message(metric: str, trainings: int) -> str:
    return (
        f"It seems to have trained {trainings} times, as over folds or seeds, and no closing mean of `{metric}` was "
        "seen. So its value is from one of them alone; to rank it by their mean, print or report that last."
    )
