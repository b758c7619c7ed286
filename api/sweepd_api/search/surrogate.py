"""A Gaussian process: Matérn 3/2, with a length scale for each feature.

Optuna's needs torch in the server and about 150 ms for a suggestion, and cannot say which features it used.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_solve, lapack, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from sweepd_api.search.history import Array

USUAL_LENGTH = 0.4  # in three dimensions; distances grow with the root of their number
LENGTH_DOUBT = 0.75  # the standard deviation of its logarithm
USUAL_NOISE = 0.05
LEAST_NOISE = 1e-4


def fit_scales(
    features: Array, scores: Array, iterations: int, doubt: float = LENGTH_DOUBT, start: Array | None = None
) -> tuple[Array, float]:
    """The likeliest logarithms of the length scales, the signal and the noise; and their log posterior."""
    count, width = features.shape
    gaps = np.square(features[:, None] - features[None]).reshape(count * count, width)
    usual = np.log([*[USUAL_LENGTH * math.sqrt(width / 3)] * width, 1, USUAL_NOISE])
    doubts = np.array([*[doubt] * width, *[max(doubt, 1)] * 2])

    def surprise(logs: Array) -> tuple[float, Array]:
        weights, noise = 3 * np.exp(-2 * logs[:-2]), math.exp(logs[-1])
        distances = np.sqrt(gaps @ weights).reshape(count, count)
        decay = np.exp(logs[-2] - distances)
        signal = (1 + distances) * decay
        factor = _factor(signal, noise)
        inverse = np.tril(lapack.dpotri(factor, lower=True)[0])
        inverse += np.tril(inverse, -1).T
        pull, strain = inverse @ scores, (logs - usual) / doubts
        misfit = inverse - np.outer(pull, pull)
        slopes = [*((misfit * decay).ravel() @ gaps * weights), np.vdot(misfit, signal), np.trace(misfit) * noise]
        value = (scores @ pull + strain @ strain) / 2 + np.log(factor.diagonal()).sum()
        return value, np.array(slopes) / 2 + strain / doubts

    bounds = [(-7, 4)] * len(usual)
    found = minimize(
        surprise,
        usual if start is None else start,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        options={"maxiter": iterations},
    )
    return found.x, -float(found.fun)


class Surrogate:
    def __init__(self, features: Array, logs: Array) -> None:
        self._stretch = math.sqrt(3) * np.exp(-logs[:-2])
        self._signal = math.exp(logs[-2])
        self._features = features
        self._factor = _factor(self._covariance(self._distances(features)), math.exp(logs[-1]))

    def mean(self, observed: Array, at: Array) -> Array:
        """`observed` may have a column for each of several quantities."""
        mean: Array = (self._covariance(self._distances(at)) + 1) @ self._solve(observed)
        return mean

    def forecast(self, observed: Array, at: Array) -> tuple[Array, Array, NDArray[np.intp]]:
        """The mean, its spread, and the observation most like each point by the features that matter."""
        distances = self._distances(at)
        likeness = self._covariance(distances) + 1
        known = solve_triangular(self._factor, likeness.T, lower=True, check_finite=False)
        spread = np.sqrt(np.maximum(self._signal + 1 - np.einsum("ij,ij->j", known, known), 1e-9))
        return likeness @ self._solve(observed), spread, distances.argmin(axis=1)

    def left_out_errors(self, observed: Array) -> Array:
        """How far each observation is from what the others predict."""
        inverse = self._solve(np.eye(len(observed)))
        errors: Array = inverse @ observed / inverse.diagonal()
        return errors

    def trend_statistics(self, observed: Array, columns: Array) -> Array:
        """For each column, Student's t for a straight-line effect of it that the features leave unexplained."""
        weighted = self._solve(columns)
        explained = (observed @ weighted) ** 2 / np.maximum(np.einsum("ij,ij->j", columns, weighted), 1e-12)
        unexplained = np.maximum(observed @ self._solve(observed) - explained, 1e-12)
        statistics: Array = np.sqrt(explained / unexplained * (len(observed) - 2))
        return statistics

    def _solve(self, observed: Array) -> Array:
        solution: Array = cho_solve((self._factor, True), observed, check_finite=False)
        return solution

    def _distances(self, at: Array) -> Array:
        distances: Array = cdist(at * self._stretch, self._features * self._stretch)
        return distances

    def _covariance(self, distances: Array) -> Array:
        covariance: Array = self._signal * (1 + distances) * np.exp(-distances)
        return covariance


def standardized(scores: Array) -> Array:
    return (scores - float(scores.mean())) / (float(scores.std()) + 1e-9)


def _factor(signal: Array, noise: float) -> Array:
    """The 1 stands for a mean that is not known."""
    covariance = signal + 1
    covariance.flat[:: len(signal) + 1] += noise + LEAST_NOISE
    factor: Array = lapack.dpotrf(covariance, lower=True)[0]
    return factor
