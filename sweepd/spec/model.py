"""The keys of the sweep file. Validation takes their short forms, and `SweepSpec.stored` gives the explicit one.

A new key needs only a field here. Its `description` goes into the manual and the JSON Schema, and its `Trait`s decide
how edits and `sweepd run --resume` treat it.
"""

import enum
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sweepd.metadata import Description, Notes, Tags
from sweepd.spec.command import Command, script_of, unknown_placeholder
from sweepd.spec.errors import MAX_PER_KIND, Key, Mistake, Section, got, mistakes_at, one_of, require_one_of
from sweepd.spec.expression import RESULT_PREFIX, Expression, parse
from sweepd.spec.parameters import MAX_PARAMETERS, Choice, Constant, Parameter, Range, flattened
from sweepd.spec.sections import (
    MAX_TRIALS,
    TIME_HINT,
    TIME_LIMITS,
    Bands,
    Budget,
    Checkpoints,
    Confirm,
    Metric,
    OptunaClass,
    Population,
    Repeat,
    Resources,
    Resume,
    SplitNames,
    StallTimeout,
    TrialCount,
    one_or_more_metrics,
)
from sweepd.spec.space import Space
from sweepd.spec.values import WHOLE, Name, PlainData, Rule, Text, as_text, is_number, optional
from sweepd.text import did_you_mean, nearest, shortened

DEFAULT_TRIALS = 30
MAX_GROUP = 64  # of fused trials
OBJECTIVE_METRIC = "value"  # the name for what an Optuna objective reports and returns
IMPORTED = "imported:study"  # the `objective` of a study that was imported, and so has no code
METADATA_KEYS = ("description", "tags", "notes")  # they may change however the sweep has ended
ENTRY_KEYS = ("run", "command", "objective")  # a sweep has one of these
ARCHIVE_ID = re.compile(r"[0-9a-f]{64}")

Search = Literal["auto", "grid", "random", "sobol", "tpe", "gp"]
LEARNING_SEARCHES = ("auto", "tpe", "gp")  # these use the results so far, and the others do not
NamedPruner = Literal["auto", "none", "median", "asha", "hyperband"]
ONE_OR_MORE = BeforeValidator(lambda written: [written] if isinstance(written, str | Mapping) else written or [])

_NEED_THE_WHOLE_SPACE = ("GridSampler", "BruteForceSampler", "PartialFixedSampler")


class Trait(enum.Enum):
    """Marks a key of `SweepSpec`, in its `Annotated` type."""

    EDITABLE = enum.auto()  # `sweepd edit` may change it
    ADDITIVE = enum.auto()  # an edit may add to it, as in `+20`
    DEFINING = enum.auto()  # trials from before and after a change to it could not be ranked together
    PATH = enum.auto()  # its texts are paths, which have a shorter limit


def _switch_or(kind: type[Section]) -> BeforeValidator:
    def validate(written: object) -> object:
        if not isinstance(written, bool | Mapping | kind):
            raise ValueError(f"expected true, false, or a mapping such as `{kind.example}`, {got(written)}.")
        return written if isinstance(written, bool) else kind.model_validate(written)

    return BeforeValidator(validate)


def _search(written: object) -> object:
    if isinstance(written, Mapping | OptunaClass):
        return OptunaClass.model_validate(written)
    return _named(written, get_args(Search), "Sampler")


def _pruner(written: object) -> object:
    if isinstance(written, OptunaClass) or (isinstance(written, Mapping) and "optuna" in written):
        return OptunaClass.model_validate(written)
    if isinstance(written, Mapping | Bands):
        return Bands.model_validate(written)
    return _named(written, get_args(NamedPruner), "Pruner")


def _named(written: object, names: tuple[str, ...], suffix: str) -> object:
    if isinstance(written, str) and written.endswith(suffix) and written.isidentifier():
        raise ValueError(f"for one of Optuna's classes, write `{{optuna: {shortened(written, 60)}}}`.")
    return require_one_of(written, names)


def _fuse(written: object) -> object:
    if written is None or isinstance(written, bool):
        return "auto" if written else False
    if written != "auto" and not (isinstance(written, int) and 2 <= written <= MAX_GROUP):
        raise ValueError(f"expected `auto`, `false`, or a group's size from 2 to {MAX_GROUP}, {got(written)}.")
    return written


def _variable_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else str(value) if is_number(value) else as_text(value)


def _address(url: str) -> str:
    if not re.fullmatch(r"https?://[!-~]{1,2000}", url):
        raise ValueError("expected an address such as https://hooks.example.org/abc.")
    return url


def _is_source(source: str) -> bool:
    return source.endswith(".py") or all(part.isidentifier() for part in source.split("."))


def _loadable(entry: str) -> str:
    source, colon, function = entry.partition(":")
    if not _is_source(source) or (colon and not function.isidentifier()):
        raise ValueError(f"expected a module, `file.py`, or `file.py:function`, {got(entry)}.")
    return entry


def _inside_code(folder: str) -> str:
    normal = os.path.normpath(folder)
    if normal.startswith(("/", "~")) or normal.partition("/")[0] == "..":
        raise ValueError(
            f"expected a folder inside `code`, relative to it, {got(folder)}; `code` may name a wider one."
        )
    return normal


class SweepSpec(Section):
    """A sweep's definition. It takes the same keys as the sweep file, with the same short forms."""

    example = "{run: train.py:train, parameters: {lr: [0.1, 0.01]}}"
    hints = dict.fromkeys(("time", *TIME_LIMITS), TIME_HINT) | dict.fromkeys(
        ("workdir", "working_dir", "chdir"), "did you mean `cwd`?"
    )

    name: Name = Field(
        "sweep", description="A name that commands accept in place of the sweep's id. By default, the folder's name."
    )
    description: Annotated[Description, Trait.EDITABLE] = Field(
        "", exclude_if=lambda text: not text, description="What the sweep is for, in up to 1,000 characters."
    )
    tags: Annotated[Tags, Trait.EDITABLE] = Field(
        [], exclude_if=lambda tags: not tags, description="Up to 50 tags to find the sweep by."
    )
    notes: Annotated[Notes, Trait.EDITABLE] = Field(
        "", exclude_if=lambda text: not text, description="Any other text, of up to 20,000 characters."
    )
    run: Annotated[Text | None, Trait.DEFINING, Trait.PATH] = Field(
        None,
        description="The training function, as `file.py:function` or `module:function`. It is called with the trial. "
        "A sweep needs one of this key, `command` and `objective`.",
    )
    objective: Annotated[Text | None, Trait.DEFINING, Trait.PATH] = optional(
        "An Optuna objective to run in place of `run`, as `file.py:function`. Its `suggest` calls define the search "
        "space, which sweepd writes into `parameters` as it learns it."
    )
    command: Annotated[Command | None, Trait.DEFINING] = Field(
        None,
        description="A script to run in place of `run`, such as `python train.py {args}`, where `{args}` becomes the "
        "trial's hyperparameters as flags. No shell is involved.",
    )
    cwd: Annotated[Annotated[Text, AfterValidator(_inside_code)] | None, Trait.DEFINING, Trait.PATH] = optional(
        "The folder inside `code` in which a `command` starts. By default, `code` itself."
    )
    hook: StrictBool = Field(
        True,
        exclude_if=lambda hook: hook is True,
        description="Whether sweepd's hook runs inside the training's Python. It sees the gradients of your own loop, "
        "and a `command`'s flags, metrics and weights.",
    )
    resume: Annotated[Resume | StrictBool, _switch_or(Resume)] = Field(
        True,
        exclude_if=lambda resume: resume is True,
        description="How a `command` resumes from its own checkpoint, so that it can be paused and moved. Lightning "
        "and the Hugging Face Trainer need no key, and `false` keeps them from being paused.",
    )
    split_on_oom: Annotated[SplitNames | StrictBool, _switch_or(SplitNames)] = Field(
        True,
        exclude_if=lambda split: split is True,
        description="Whether a script or a loop of your own that runs out of memory runs again with half the "
        "`batch_size` and twice the `accumulation_steps`, if the sweep has both. A mapping gives their names.",
    )
    metric: Annotated[Metric, BeforeValidator(one_or_more_metrics, Metric | list[Metric | str]), Trait.DEFINING] = (
        Field(
            Metric(),
            description="The metric that trials are ranked by: a name, or a mapping. By default, `val_loss`. A "
            "list of 2 to 4 "
            "asks for the Pareto front of those objectives.",
        )
    )
    parameters: Annotated[dict[Name, Parameter], Trait.EDITABLE, Trait.DEFINING] = Field(
        description="From 1 to 200 hyperparameters. Each is a range, a list, a distribution, a constant or an "
        "expression. An `objective` needs none."
    )
    constraints: Annotated[list[Rule], Field(max_length=100), ONE_OR_MORE, Trait.EDITABLE] = Field(
        default_factory=list,
        description="Up to 100 conditions that each trial's hyperparameters must meet, such as "
        "`batch_size * accumulation_steps <= 256`, or that its results must meet for it to win, such as "
        "`latency < 5`.",
    )
    start_with: Annotated[list[dict[Name, PlainData]], Field(max_length=1_000), ONE_OR_MORE] = Field(
        default_factory=list,
        description="Up to 1,000 configurations to run first. A hyperparameter that is left out is taken from the "
        "middle of its range.",
    )
    warm_start: Name | None = Field(
        None, description="The id or name of an earlier sweep, whose trials the sampler learns from."
    )
    search: Annotated[Search | OptunaClass, BeforeValidator(_search), Trait.EDITABLE, Trait.DEFINING] = Field(
        "auto",
        description="The sampler, which chooses each trial's hyperparameters. `auto` starts with Sobol points and "
        "goes on with Bayesian optimization. `tpe` and `gp` are Optuna's, and a mapping such as "
        "`{optuna: CmaEsSampler}` gives any other of its samplers.",
    )
    pruner: Annotated[NamedPruner | Bands | OptunaClass, BeforeValidator(_pruner), Trait.DEFINING] = Field(
        "auto",
        description="The rule that stops unpromising trials early. `auto` pauses trials at rungs and resumes the most "
        "promising, and `none` stops only on NaN. A mapping such as `{optuna: MedianPruner}` gives any of "
        "Optuna's pruners, and `{bands: [3, 9]}` gives W&B's Hyperband.",
    )
    budget: Annotated[Budget, Trait.EDITABLE, Trait.ADDITIVE] = Field(
        Budget(),
        description="How much the sweep may spend: a number of trials, a time such as `2h`, or a mapping of limits. "
        "By default, 30 trials, or the whole grid with `search: grid`.",
    )
    concurrency: Annotated[TrialCount | None, Trait.EDITABLE, Trait.ADDITIVE] = Field(
        None, description="The most trials that may run at once. By default, there is no limit."
    )
    fuse: Annotated[Literal["auto", False] | int, BeforeValidator(_fuse), WHOLE, Trait.EDITABLE] = Field(
        False,
        exclude_if=lambda fuse: fuse is False,
        description="Whether trials of `trial.fit` train together as one stacked model. `auto` measures how many are "
        "fastest, if any, and a number from 2 to 64 sets the group's size without measuring.",
    )
    priority: Annotated[int, Field(strict=True, ge=-1_000, le=1_000), WHOLE, Trait.EDITABLE] = Field(
        0, description="A free worker goes to the sweep with the highest priority, from -1,000 to 1,000."
    )
    confirm: Annotated[Confirm | None, Trait.EDITABLE, Trait.ADDITIVE] = Field(
        None, description="Runs the top configurations again on fresh seeds after the search. By default, it is off."
    )
    repeat: Annotated[Repeat | None, Trait.DEFINING] = optional(
        "Runs each configuration up to 100 times, as in `{fold: [0, 1, 2]}` or `{seeds: 3}`, and ranks it by the mean."
    )
    population: Annotated[Population | None, Trait.DEFINING] = optional(
        "Turns on population-based training, with this many members, or with a mapping."
    )
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32), WHOLE, Trait.DEFINING] = Field(
        0, description="The seed of the search and of every trial, from 0 to 2**32 - 1."
    )
    code: Annotated[Text | None, Trait.PATH] = Field(
        None,
        description="The folder that is sent to the workers, of up to 100 MB in 20,000 files. By default, the sweep "
        "file's folder. Writing `null` sends nothing.",
    )
    data: Annotated[dict[Text, Text], Trait.PATH] = Field(
        default_factory=dict,
        fail_fast=True,
        description="Up to 5,000 paths that are linked into each trial's folder rather than sent, and so must exist on "
        "the workers. By default, `data` and `datasets` beside the sweep file and in `cwd`.",
    )
    preload: Annotated[
        list[Annotated[Text, AfterValidator(_loadable)]], Field(max_length=100), ONE_OR_MORE, Trait.PATH
    ] = Field(
        default_factory=list,
        description="Up to 100 modules, files or functions (`file.py:function`) that each worker loads once, before it "
        "forks the trials. They must not use CUDA. It cannot be combined with `command` or `wandb`.",
    )
    resources: Resources = Field(Resources(), description="Each trial's GPUs and processes, and its limits.")
    stall_timeout: StallTimeout = Field(
        "auto",
        description="How long a trial may make no progress before it is ended as `hung`, such as `10m`. `auto` is 30 "
        "minutes, or five times the trial's longest gap so far if that is more. `null` turns it off.",
    )
    checkpoints: Checkpoints = Field(Checkpoints(), description="How often trials are saved, and whose weights stay.")
    env: Annotated[dict[Text, Annotated[str, BeforeValidator(_variable_text)]], Trait.DEFINING] = Field(
        default_factory=dict,
        fail_fast=True,
        description="Up to 5,000 environment variables for each trial. The database stores them as plain text.",
    )
    wandb: Annotated[Literal["stand-in", "real"], one_of("stand-in", "real")] | None = Field(
        None,
        description="What `import wandb` gives a trial: a `stand-in` that needs no account, or the `real` library. "
        "Either way the trial's hyperparameters are in `wandb.config`. By default, sweepd leaves `wandb` alone.",
    )
    webhook: Annotated[Text, AfterValidator(_address)] | None = Field(
        None, description="A URL, such as a Slack webhook, to which the server posts when the sweep ends or pauses."
    )

    @classmethod
    def _complete(cls, mapping: dict[str, Any]) -> dict[str, Any]:
        given = [key for key in ENTRY_KEYS if mapping.get(key) is not None]
        if not given:
            raise mistakes_at({("run",): "this key is required, or else `command: python train.py {args}`."})
        if given[1:]:
            raise mistakes_at({(given[1],): f"a sweep has `{given[0]}` or `{given[1]}`; remove one."})
        if given != ["command"] and isinstance(mapping.get("resume"), Mapping | Resume):
            raise mistakes_at({("resume",): "only a `command` takes this; a function resumes through `trial.steps`."})
        if mapping.get("hook") is False and isinstance(mapping.get("resume"), Mapping | Resume):
            raise mistakes_at({("resume",): "it is the hook that sees when a checkpoint is whole; remove `hook`."})
        if mapping.get("command") is not None and mapping.get("preload"):
            raise mistakes_at({("preload",): "a `command` starts afresh for each trial; remove this, or use `run`."})
        if given != ["command"] and mapping.get("cwd") is not None:
            raise mistakes_at({("cwd",): "only a `command` takes this; a function starts in `code`."})
        if mapping.get("wandb") and mapping.get("preload"):
            raise mistakes_at({("preload",): "preloaded code would import the real `wandb`; remove this, or `wandb`."})
        if given != ["objective"]:
            return mapping
        if isinstance(mapping.get("metric"), list):
            raise mistakes_at({("metric",): "an `objective` has one value; for several, write a function for `run`."})
        metric = mapping.get("metric", {})
        return {
            "parameters": {},
            **mapping,
            "metric": {"name": OBJECTIVE_METRIC, **metric} if isinstance(metric, Mapping) else metric,
        }

    @field_validator("run", "objective")
    @classmethod
    def _names_a_function(cls, run: str | None) -> str | None:
        if run is None:
            return None
        source, _, function = run.rpartition(":")
        if not (_is_source(source) and function.isidentifier()):
            script = "; for a script, write `command` instead" if ".py" in run and ":" not in run else ""
            raise ValueError(f"expected `file.py:function` or `module:function`, {got(run)}{script}.")
        return run

    @field_validator("parameters", mode="before")
    @classmethod
    def _without_groups(cls, written: object) -> object:
        return flattened(written) if isinstance(written, Mapping) else written

    @field_validator("parameters")
    @classmethod
    def _has_parameters(cls, parameters: dict[str, Parameter], info: ValidationInfo) -> dict[str, Parameter]:
        if not (info.data.get("objective", "invalid") is None) <= len(parameters) <= MAX_PARAMETERS:
            raise ValueError(f"expected 1 to {MAX_PARAMETERS} parameters, got {len(parameters)}.")
        return parameters

    @field_validator("data", mode="before", json_schema_input_type=dict[str, str] | list[str] | str | None)
    @classmethod
    def _links(cls, written: object) -> object:
        """`data` is stored as {name in the trial's working folder: path on the worker}."""
        if isinstance(written, Mapping):
            return written
        paths = [] if written is None else written if isinstance(written, list | tuple) else [written]
        links: dict[str, str] = {}
        for index, item in enumerate(paths):
            path = PurePosixPath(str(as_text(item)))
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
        found: dict[Key, str] = {}
        mistakes = [*self._objective_mistakes()] or [
            *self.space.mistakes([] if self.objective else self.start_with),
            *self._command_mistakes(),
            *self._split_mistakes(),
            *self._result_mistakes(),
            *self._repeat_mistakes(),
            *self._population_mistakes(),
            *self._fuse_mistakes(),
        ]
        for key, message in mistakes or self._search_mistakes():  # these need a valid space
            found[key] = f"{found[key]} Also, {message}" if key in found else message
        if found:
            raise mistakes_at(found)
        return self

    def _command_mistakes(self) -> Iterator[Mistake]:
        unknown = (unknown_placeholder([argument], self.parameter_names) for argument in self.command or ())
        messages = dict.fromkeys(itertools.islice(filter(None, unknown), MAX_PER_KIND))
        return (Mistake(("command",), message) for message in messages)

    def _objective_mistakes(self) -> Iterator[Mistake]:
        if not self.objective:
            return
        if self.constraints:
            yield Mistake(("constraints",), "an `objective` has none; let it raise `optuna.TrialPruned` instead.")
        for key in (key for key in ("repeat", "population") if getattr(self, key)):
            yield Mistake((key,), "an `objective` cannot have this; write a function for `run` instead.")
        if self.search == "grid" or getattr(self.search, "optuna", None) in _NEED_THE_WHOLE_SPACE:
            yield Mistake(("search",), f"`{self.search}` needs the whole search space, which an `objective` lacks.")
        if isinstance(self.split_on_oom, SplitNames):
            yield Mistake(("split_on_oom",), "an `objective` chooses its own values, so they cannot be changed.")
        for name, parameter in self.parameters.items():
            if parameter.when or parameter.path or not isinstance(parameter, Range | Choice | Constant):
                yield Mistake(("parameters", name), "an `objective` defines its own search space; remove this.")

    def _split_mistakes(self) -> Iterator[Mistake]:
        for key, name in dict(self.split_on_oom).items() if isinstance(self.split_on_oom, SplitNames) else ():
            if name not in self.parameters:
                fix = did_you_mean(name, self.parameters).rstrip(".") or "; add it, as a constant if it is not swept."
                yield Mistake(("split_on_oom", key), f"there is no parameter `{name}`{fix}")

    def _result_mistakes(self) -> Iterator[Mistake]:
        """A name that is no parameter's is taken for a result, unless it looks like a slip."""
        known = {each.name for each in self.metric.objectives}
        for index, rule in enumerate(map(parse, self.constraints)):
            for name in sorted(rule.names - self.parameters.keys()):
                is_sure = name in known or name.startswith(RESULT_PREFIX)
                if not is_sure and (meant := nearest(name, self.parameters)):
                    fix = f"did you mean `{meant}`?" + f" For a result, write `{RESULT_PREFIX}{name}`." * rule.is_limit
                    yield Mistake(("constraints", index), f"there is no parameter `{name}`; {fix}")
                elif not rule.is_limit:
                    fix = f"if it is text, write '{name}', and if it is a result, compare it with `<` or `>`."
                    yield Mistake(("constraints", index), f"there is no parameter `{name}`; {fix}")
        if self.metric.others and self.pruner not in ("auto", "none"):
            yield Mistake(("pruner",), "this pruner looks at one objective alone; use `auto` or `none`.")
        if self.metric.others and self.confirm:
            yield Mistake(("confirm",), "it picks one winner, and several objectives have a front; remove one.")

    def _repeat_mistakes(self) -> Iterator[Mistake]:
        if not self.repeat:
            return
        for name in sorted(self.repeat.values.keys() & self.space.names):
            yield Mistake(("repeat", name), "this is among `parameters` too; remove it there.")
        if self.confirm:
            yield Mistake(("confirm",), "`repeat` already ranks by a mean; remove this, and add `seeds` there.")
        if self.metric.others:
            yield Mistake(("repeat",), "it ranks by the mean of one metric; make the others constraints.")

    def _population_mistakes(self) -> Iterator[Mistake]:
        if not (population := self.population):
            return
        is_own_budget = self.budget in (Budget(), Budget(trials=population.size * population.rounds))
        replaced = {"search": self.search != "auto", "pruner": self.pruner != "auto", "budget": not is_own_budget}
        for key in (key for key in replaced if replaced[key]):
            yield Mistake((key,), "`population` takes its place, and costs `size` full trainings; remove this.")
        if self.repeat or self.confirm or self.has_tradeoffs or self.metric.target is not None:
            others = "`repeat`, `confirm`, a `target`, several objectives or constraints on results"
            yield Mistake(("population",), f"it cannot be combined with {others}.")
        if self.command and not (self.resume and self.hook):
            yield Mistake(("population",), "its members copy checkpoints, so it needs `hook` and `resume`.")
        for index, name in enumerate(population.perturb or ()):
            if name not in self.space.axes:
                yield Mistake(
                    ("population", "perturb", index), f"`{name}` is not swept{did_you_mean(name, self.space.axes)}"
                )
        if not self.perturbed:
            yield Mistake(("population",), "no parameter is a range of floats; name those to change in `perturb`.")

    def _fuse_mistakes(self) -> Iterator[Mistake]:
        obstacles = {
            "only a function that calls `trial.fit` can be fused; remove this, and try `--slots auto`.": not self.run,
            "fused trials share their time, so `resources.time` would be unfair; remove one.": self.resources.time,
            "a trial with several GPUs or processes cannot be fused; remove this.": (
                (self.resources.processes or self.resources.gpus or 1) > 1
            ),
            "`wandb` has one run for each process, and fused trials share theirs; remove one.": self.wandb,
            "it cannot be combined with `population`; remove one.": self.population,
        }
        return (Mistake(("fuse",), why) for why, is_met in obstacles.items() if is_met and self.fuse)

    def _search_mistakes(self) -> Iterator[Mistake]:
        if self.space.is_weighted and (self.search in ("grid", *LEARNING_SEARCHES) or not isinstance(self.search, str)):
            yield Mistake(("search",), "`weights` need `search: random` or `search: sobol`.")
        if self.search != "grid":
            return
        for name in (name for name, parameter in self.parameters.items() if parameter.size is None):
            yield Mistake(("parameters", name), "`search: grid` needs a list of values, or a range with a `step`.")
        if (self.max_trials or 0) > MAX_TRIALS and not self.budget.limits_compute:
            message = f"the grid has more than {MAX_TRIALS:,} cells; shrink it, or set `budget: {{trials: N}}`."
            yield Mistake(("search",), message)

    @cached_property
    def space(self) -> Space:
        return Space(self.parameters, [it for it in self.constraints if parse(it).names <= self.parameters.keys()])

    @cached_property
    def result_constraints(self) -> dict[str, Expression]:
        return {text: parse(text) for text in self.constraints if not parse(text).names <= self.parameters.keys()}

    @cached_property
    def result_names(self) -> tuple[str, ...]:
        """The metrics, beside the first objective, that each completed trial must have reported."""
        named = {name for rule in self.result_constraints.values() for name in rule.names} - self.parameters.keys()
        names = [each.name for each in self.metric.others] + sorted(it.removeprefix(RESULT_PREFIX) for it in named)
        return tuple(name for name in dict.fromkeys(names) if name != self.metric.name)

    @property
    def has_tradeoffs(self) -> bool:
        """Whether a trial is judged by more than one number."""
        return bool(self.metric.others or self.result_constraints)

    @property
    def parameter_names(self) -> set[str]:
        """All the names that a trial may get values for."""
        return self.space.names | {*(self.repeat.values if self.repeat else ())}

    @property
    def perturbed(self) -> list[str]:
        floats = [name for name, axis in self.space.axes.items() if axis.size is None]
        return (self.population and self.population.perturb) or floats

    @property
    def function(self) -> str | None:
        return self.run or self.objective

    @property
    def split_names(self) -> tuple[str, str] | None:
        names = self.split_on_oom if isinstance(self.split_on_oom, SplitNames) else SplitNames()
        is_on = self.split_on_oom and self.hook and not self.objective
        return (names.batch_size, names.accumulation_steps) if is_on else None

    @property
    def source(self) -> str | None:
        """The file (relative to `code`) or the module that trials start in, if that is known."""
        if self.function:
            return self.function.rpartition(":")[0]
        script = script_of(self.command or [])
        return os.path.normpath(PurePosixPath(self.cwd, script)) if script and self.cwd else script

    @property
    def grid_size(self) -> int | None:
        """The number of distinct configurations, or None if a range is continuous or the space is not known."""
        return None if self.objective else self.space.size

    @property
    def max_trials(self) -> int | None:
        """The most trials that the search will start, or None if only compute limits them."""
        return min(filter(None, [self.budgeted_trials, self.distinct_trials]), default=None)

    @property
    def budgeted_trials(self) -> int | None:
        if self.population:
            return self.population.size * self.population.rounds
        if self.budget.trials or self.budget.limits_compute:
            return self.budget.trials
        return self.grid_size if self.search == "grid" else DEFAULT_TRIALS

    @property
    def distinct_trials(self) -> int | None:
        """The most trials that are possible, if the sampler never repeats a configuration."""
        return None if self.search == "random" or self.population else self.grid_size

    def without_secrets(self) -> Self:
        hidden = "(hidden)"
        webhook = self.webhook and f"https://{hidden}"
        return self.model_copy(update={"env": dict.fromkeys(self.env, hidden), "webhook": webhook})

    def stored(self) -> dict[str, Any]:
        """The explicit form, which leaves no choice to a default that could change."""
        budget = self.budget.model_dump(exclude_none=True) or {"trials": self.budgeted_trials}
        return {**self.model_dump(mode="json"), "budget": budget}


def keys_with(trait: Trait) -> tuple[str, ...]:
    return tuple(name for name, field in SweepSpec.model_fields.items() if trait in field.metadata)
