"""The sweep document. Short forms go in; the explicit form comes out of `model_dump`."""

import math
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sweepd.spec.limits import Checkpoints, Resources, Span, StallTimeout
from sweepd.spec.mistakes import Section, got, mistakes_at, one_of
from sweepd.spec.parameters import Parameter, PlainData, Rule, is_number
from sweepd.spec.space import Space
from sweepd.text import storable

DEFAULT_TRIALS = 30
MAX_TRIALS = 1_000_000
MAX_PARAMETERS = 200
MAX_NAME_LENGTH = 200
ARCHIVE_ID = re.compile(r"[0-9a-f]{64}")


def _text(value: object) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise ValueError(f"expected text, {got(value)}.")
    if value != storable(value):
        raise ValueError("expected text with no NUL and no lone surrogate.")
    return value


def _name(name: str) -> str:
    if not 0 < len(name.strip()) <= len(name) <= MAX_NAME_LENGTH or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise ValueError(f"expected one line of 1 to {MAX_NAME_LENGTH} characters, {got(name)}.")
    return name


def _variable_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else str(value) if is_number(value) else _text(value)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


WHOLE = BeforeValidator(_whole)  # `1e3` trials is a thousand
ONE_OR_MORE = BeforeValidator(lambda written: [written] if isinstance(written, str | Mapping) else written or [])
Search = Literal["auto", "grid", "random", "sobol", "tpe", "gp"]
Pruner = Literal["auto", "none", "median", "asha", "hyperband"]
Text = Annotated[str, BeforeValidator(_text)]
Name = Annotated[Text, AfterValidator(_name)]


class Metric(Section):
    """The figure that trials are ranked by."""

    later_keys = ("pattern",)
    example = "{name: val_accuracy, goal: maximize}"

    name: Name = "val_loss"
    goal: Annotated[Literal["minimize", "maximize"], one_of("minimize", "maximize")] = "minimize"
    summary: Annotated[Literal["last", "best"], one_of("last", "best")] = "last"
    reports: Annotated[int, Field(strict=True, ge=1, le=10**9), WHOLE] | None = None

    @classmethod
    def _expand(cls, written: object) -> object:
        return {"name": written} if isinstance(written, str) else written

    def cost(self, value: float) -> float:
        """`value`, signed so that lower is better."""
        return value if self.goal == "minimize" else -value

    def summarize(self, so_far: float | None, latest: float) -> float | None:
        """A trial's value, once it has also reported `latest`."""
        if not math.isfinite(latest):
            return None
        if so_far is None or self.summary == "last":
            return latest
        return min(so_far, latest, key=self.cost)


class Budget(Section):
    """Whichever is reached first ends the sweep."""

    example = "{trials: 60}"

    trials: Annotated[int, Field(strict=True, ge=1, le=MAX_TRIALS), WHOLE] | None = None
    full_trainings: Annotated[float, Field(strict=True, gt=0, le=MAX_TRIALS)] | None = None
    time: Span | None = None

    @property
    def limits_compute(self) -> bool:
        return bool(self.full_trainings or self.time)


class Confirm(Section):
    """Runs the leaders again on fresh seeds, once the search is over."""

    example = "{top: 3, seeds: 5}"

    top: Annotated[int, Field(strict=True, ge=1, le=20), WHOLE] = 3
    seeds: Annotated[int, Field(strict=True, ge=2, le=100), WHOLE] = 5


class SweepSpec(Section):
    """A sweep: the same keys as the sweep file, with the same short forms."""

    later_keys = ("command", "preload")
    example = "{run: train.py:train, parameters: {lr: [0.1, 0.01]}}"

    name: Name = "sweep"
    run: Text
    metric: Metric = Metric()
    parameters: dict[Name, Parameter]
    constraints: Annotated[list[Rule], Field(max_length=100), ONE_OR_MORE] = Field(default_factory=list)
    start_with: Annotated[list[dict[Name, PlainData]], Field(max_length=1_000), ONE_OR_MORE] = Field(
        default_factory=list
    )
    warm_start: Name | None = None
    search: Annotated[Search, one_of(*get_args(Search))] = "auto"
    pruner: Annotated[Pruner, one_of(*get_args(Pruner))] = "auto"
    budget: Budget = Budget()
    concurrency: Annotated[int, Field(strict=True, ge=1, le=MAX_TRIALS), WHOLE] | None = None
    confirm: Confirm | None = None
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32), WHOLE] = 0
    code: Text | None = None
    data: dict[Text, Text] = Field(default_factory=dict)
    resources: Resources = Resources()
    stall_timeout: StallTimeout = "auto"
    checkpoints: Checkpoints = Checkpoints()
    env: dict[Text, Annotated[str, BeforeValidator(_variable_text)]] = Field(default_factory=dict)

    @field_validator("run")
    @classmethod
    def _names_a_function(cls, run: str) -> str:
        source, _, function = run.rpartition(":")
        is_source = source.endswith(".py") or all(part.isidentifier() for part in source.split("."))
        if not (is_source and function.isidentifier()):
            raise ValueError(f"expected `file.py:function` or `module:function`, {got(run)}.")
        return run

    @field_validator("parameters")
    @classmethod
    def _has_parameters(cls, parameters: dict[str, Parameter]) -> dict[str, Parameter]:
        if not 1 <= len(parameters) <= MAX_PARAMETERS:
            raise ValueError(f"expected 1 to {MAX_PARAMETERS} parameters, got {len(parameters)}.")
        return parameters

    @field_validator("data", mode="before", json_schema_input_type=dict[str, str] | list[str] | str | None)
    @classmethod
    def _links(cls, written: object) -> object:
        """Stored as {name in the trial's working folder: path on the worker}."""
        if isinstance(written, Mapping):
            return written
        paths = [] if written is None else written if isinstance(written, list | tuple) else [written]
        links: dict[str, str] = {}
        for index, item in enumerate(paths):
            path = PurePosixPath(str(_text(item)))
            link = path.name if path.is_absolute() or str(path).startswith("~") else str(path)
            if link in links:
                raise mistakes_at({(index,): f"two folders would be linked as `{link}`; write `{{name: path}}`."})
            links[link] = str(path)
        return links

    @field_validator("data")
    @classmethod
    def _links_have_names(cls, links: dict[str, str]) -> dict[str, str]:
        for link in links:
            if os.path.isabs(link) or os.path.basename(os.path.normpath(link)) in ("", ".", ".."):  # noqa: PTH117, PTH119
                raise mistakes_at({(link,): f"expected a folder with a name of its own, {got(link)}."})
        return links

    @field_validator("env")
    @classmethod
    def _settable(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not (name.isascii() and name.isidentifier()):
                raise mistakes_at({(name,): "expected a variable name of letters, digits and underscores."})
            if name == "CUDA_VISIBLE_DEVICES":
                raise mistakes_at({(name,): "the worker sets this; remove it, and choose a GPU with `--gpu`."})
        return env

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        if mistakes := dict(self.space.mistakes(self.start_with)):
            raise mistakes_at(mistakes)
        if self.search != "grid":
            return self
        continuous = [name for name, parameter in self.parameters.items() if parameter.size is None]
        if continuous:
            message = "`search: grid` needs a list of values, or a range with a `step`."
            raise mistakes_at({("parameters", name): message for name in continuous})
        if (self.max_trials or 0) > MAX_TRIALS and not self.budget.limits_compute:
            message = f"the grid has more than {MAX_TRIALS:,} cells; shrink it, or set `budget: {{trials: N}}`."
            raise mistakes_at({("search",): message})
        return self

    @cached_property
    def space(self) -> Space:
        return Space(self.parameters, self.constraints)

    @property
    def grid_size(self) -> int | None:
        """How many distinct settings there are; None when a range is continuous."""
        return self.space.size

    @property
    def max_trials(self) -> int | None:
        """None when only compute limits them."""
        return min(filter(None, [self.budgeted_trials, self.distinct_trials]), default=None)

    @property
    def budgeted_trials(self) -> int | None:
        if self.budget.trials or self.budget.limits_compute:
            return self.budget.trials
        return self.grid_size if self.search == "grid" else DEFAULT_TRIALS

    @property
    def distinct_trials(self) -> int | None:
        """The most that a search which repeats no setting can run."""
        return self.grid_size if self.search in ("grid", "auto") else None

    def stored(self) -> dict[str, Any]:
        """The explicit form, which leaves nothing to a default."""
        budget = self.budget.model_dump(exclude_none=True) or {"trials": self.max_trials}
        return {**self.model_dump(mode="json"), "budget": budget}
