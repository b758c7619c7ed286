"""Trials in, decision out. The study is rebuilt from the trials for each decision, so nothing is kept."""

import optuna

from sweepd_api.search.history import PastTrial
from sweepd_api.search.pruning import judge, rung_values, rungs_of
from sweepd_api.search.sampling import suggest

__all__ = ["PastTrial", "judge", "rung_values", "rungs_of", "suggest"]

optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces every study
