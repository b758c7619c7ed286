"""Imports and calls the user's training function, on a worker or in `sweepd rerun`."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from sweepd import current
from sweepd.errors import InputError, TrialStopped
from sweepd.protocol import Assignment, Outcome
from sweepd.text import counted, did_you_mean
from sweepd.trial import Trial
from sweepd.trial.loop import LoopDiagnostics
from sweepd.trial.reporter import SweepContext
from sweepd_workers.channel import Task
from sweepd_workers.script.arguments import lay_out_stand_in, wandb_environment

_preloaded: set[str] = set()
_files: dict[str, ModuleType] = {}
IMPORTED = _preloaded, _files  # each trial of a fused group has its own


@contextlib.contextmanager
def ending_children() -> Iterator[None]:
    """Ends a child that the user's code forks where that code ends, as the end of a script would."""
    pid, error = os.getpid(), None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if os.getpid() != pid:
            _end_child(error)


def prepare(
    task: Task, device: str, context: SweepContext, rank: int = 0, world_size: int = 1
) -> tuple[Callable[[Trial], object], Trial]:
    """Enters the working folder, seeds the generators and imports the code, in that order."""
    import torch

    assignment = task.assignment
    started_in = Path.cwd()
    os.chdir(task.working_folder)
    os.environ["SWEEPD_SCRATCH"] = str(task.staging)
    if assignment.wandb:
        own = task.model_copy(update={"staging": task.staging / f"rank-{rank}"})
        own.staging.mkdir()
        os.environ.update(wandb_environment(own), SWEEPD_PARAMS=json.dumps(assignment.params))
        sys.path.insert(0, str(lay_out_stand_in(own)))
    trial = current.trial = Trial(assignment, context, torch.device(device), task.output_folder)
    trial.rank, trial.world_size = rank, world_size
    _watch_threads(trial)
    root = task.working_folder if assignment.code else started_in
    preload(assignment.preload, root)
    if assignment.hook and rank == 0 and context.group_size == 1:
        _monitor_loop(trial, assignment)
    seed_generators(assignment.seed)
    function = load_function(assignment.run or "", root)
    _count_optimizer_steps()
    if assignment.is_objective:
        from sweepd.trial.objective import run_objective

        trial._params.unread.clear()
        trial._catch = getattr(function, "sweepd_catch", None)
        return functools.partial(run_objective, function, assignment=assignment), trial
    return function, trial


def call(function: Callable[[Trial], object], trial: Trial) -> object:
    """Calls the training function. A clean `sys.exit` counts as a return, unless the training is midway."""
    returned = None
    try:
        with ending_children():
            returned = function(trial)
    except SystemExit as error:
        if error.code not in (0, None) or trial._context.is_midway:
            raise
    finally:
        for finish in trial._at_end:
            finish()
    if trial._context.is_lost:
        raise TrialStopped
    if trial._fatal_error:
        raise trial._fatal_error
    for send_pending in trial._before_end:
        send_pending()
    return _first_objective(returned, trial)


def _first_objective(returned: object, trial: Trial) -> object:
    """With several objectives, a function may return one value for each, as an Optuna objective does."""
    if not ((names := trial._objectives) and isinstance(returned, tuple | list)):
        return returned
    if len(returned) != len(names):
        raise InputError(f"It returned {counted(len(returned), 'value')}, and `metric` has {len(names)} objectives.")
    values = current.as_metrics(dict(zip(names, returned, strict=True)), {}, names[0])
    trial._context.record({name: values[name] for name in names[1:]}, None)
    return values[names[0]]


def traceback_of(error: BaseException, task: Task | None) -> str:
    """Formats a traceback without the worker's own frames or the temporary folder's name."""
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return task.shortened_paths(text) if task else text


@ending_children()
def preload(entries: Sequence[str], root: Path) -> None:
    """Imports each entry once, even across forks. An entry that names a function calls it and caches its result."""
    for entry in (entry for entry in entries if entry not in _preloaded):
        seed_generators(0)  # the same whether it is done once, or for each trial
        source, _, name = entry.partition(":")
        module = _import(source, root)
        if name:
            setattr(module, name, functools.cache(_function(module, source, name)))
            getattr(module, name)()
        _preloaded.add(entry)


@ending_children()
def load_function(run: str, root: Path) -> Callable[[Trial], object]:
    """Imports the training function. `root` is the code folder, or the worker's own if no code is shipped."""
    source, _, name = run.rpartition(":")
    function = _function(_import(source, root), source, name)
    try:
        inspect.signature(function).bind("trial")
    except TypeError:
        raise InputError(f"`{name}` must take the trial as its one argument: `def {name}(trial):`.") from None
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError(
            f"`{name}` must be a plain function, with no `async` or `yield`; report through `trial.report`."
        )
    return function


def seed_generators(seed: int) -> None:
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _watch_threads(trial: Trial) -> None:
    """Hides a stop's traceback in other threads, and fails the trial if an error ends its training thread."""
    show = threading.excepthook

    def handle(failure: threading.ExceptHookArgs) -> None:
        if issubclass(failure.exc_type, TrialStopped):
            return
        if failure.thread is trial._training_thread and trial._context.is_midway:
            trial._fatal_error = failure.exc_value
        show(failure)

    threading.excepthook = handle


def _monitor_loop(trial: Trial, assignment: Assignment) -> None:
    from sweepd.hook.monitor import Monitor

    context, loop = trial._context, LoopDiagnostics(trial._context, assignment)

    def stop() -> None:
        raise TrialStopped

    def finish() -> None:
        with contextlib.suppress(TrialStopped):
            monitor.finish()
        has_failed = sys.exception() is not None and not isinstance(sys.exception(), SystemExit)
        if (outcome := loop.conclude(Outcome(state="failed" if has_failed else "completed"))).state == "nan":
            context.finish(outcome)

    monitor = Monitor(lambda **event: loop.handle(event), stop, waits=context.waits_for_device)
    monitor.install()
    trial._at_end.append(finish)


@functools.cache
def _count_optimizer_steps() -> None:
    """Counts optimizer steps, so that a loop that dies before its first report still has a memory curve.

    A loop that leaves all reporting to another thread also stops here, once that thread has been stopped.
    """
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(*_: object) -> None:
        if not torch.compiler.is_compiling() and isinstance(trial := current.trial, Trial):
            trial._context.count_step("update")
            if trial._has_raised_stop and trial._context.length is None:  # `steps` and `fit` stop between steps
                trial._obey_stop()

    register_optimizer_step_post_hook(count)


def _end_child(error: BaseException | None) -> NoReturn:
    status = 1
    try:
        if not isinstance(error, SystemExit | None):
            traceback.print_exception(error)
        elif isinstance(code := (error and error.code) or 0, int):
            status = code & 0xFF
        else:
            print(code, file=sys.stderr)
        sys.stdout.flush()
    finally:
        os._exit(status)


def _import(source: str, root: Path) -> ModuleType:
    sys.argv = [source]  # so that a module that parses arguments as it loads gets its defaults
    sys.path.insert(0, str(root))
    if not source.endswith(".py"):
        return importlib.import_module(source)
    if source not in _files:
        _files[source] = _import_file(root / source, root)
    return _files[source]


def _function(module: ModuleType, source: str, name: str) -> Callable[..., object]:
    function: Callable[..., object] | None = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"`{source}` has no function `{name}`{did_you_mean(name, functions)}")
    return function


def _import_file(path: Path, root: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The worker has no {path}; ship it with `code`, or give `run` a path that every worker has.")
    sys.path.insert(1, os.fspath(path.parent))  # its neighbours can be imported, as a script's can
    if path.is_relative_to(root) and path.parent != root and (path.parent / "__init__.py").exists():
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))

    # Under its own name, for pickle and for neighbours that import it; but `code.py` must not replace `code`.
    name = f"_sweep_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
