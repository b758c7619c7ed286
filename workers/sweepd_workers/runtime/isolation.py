"""Keeps apart the trials that share a process. Each has its own folder, log, environment and copy of its modules.

What cannot be copied, such as a `preload`, is watched instead: trials are not fused if their code changes it.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sweepd import current
from sweepd.training.fusion.fingerprint import Fingerprint, is_users_module
from sweepd.training.fusion.tracing import CannotFuse
from sweepd_workers.runtime import user_code

_ONE_RUN_PER_PROCESS = ("wandb", "mlflow", "comet_ml", "clearml")


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _contents(container: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    def replace(items: Any) -> None:
        container.clear()
        container.update(items)

    return container.copy, replace


def _if_readable(
    get: Callable[[], Any], apply: Callable[[Any], None]
) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """An ended trial's folder is gone, and torch refuses to read TF32's old settings once its new ones are used."""

    def read() -> Any:
        with contextlib.suppress(FileNotFoundError, RuntimeError):
            return get()
        return None

    return read, lambda value: None if value is None else apply(value)


def _set_environment(wanted: dict[bytes, bytes]) -> None:
    for name, _ in wanted.items() ^ _ENVIRONMENT.items():
        if name in wanted:
            os.environb[name] = wanted[name]
        else:
            del os.environb[name]


_ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # much quicker to copy

# Each has a getter and a setter. The first few change the result of a step, so a stack's members must agree on them.
_TORCH_SETTINGS = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    _if_readable(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _if_readable(*_attribute(torch.backends.cudnn, "allow_tf32")),
    *(_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
]
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    *_TORCH_SETTINGS,
    _if_readable(os.getcwd, os.chdir),
    (_ENVIRONMENT.copy, _set_environment),
    *(_attribute(sys, name) for name in ("stdout", "stderr", "argv")),
    (lambda: [*sys.path], partial(setattr, sys, "path")),
    (lambda: [*logging.root.handlers], partial(setattr, logging.root, "handlers")),
    (lambda: logging.root.level, logging.root.setLevel),
    _attribute(current, "trial"),
    *map(_contents, user_code.IMPORTED),
]


class TrialState:
    """One trial's part of the process."""

    def __init__(self, log: int, settings: list[Any]) -> None:
        self.log, self.settings = log, settings
        self.exit_handlers: list[Callable[[], object]] = []

    @property
    def torch_settings(self) -> list[Any]:
        return self.settings[: len(_TORCH_SETTINGS)]


class _Registry:
    """A table of the process's, such as `sys.modules`, in which each trial has its own entries for the user's code."""

    def __init__(self, table: dict[str, Any], is_users: Callable[[str], bool]) -> None:
        self._table, self._is_users = table, is_users
        self._shared, self._size = set(table), len(table)
        self._entries: defaultdict[TrialState, dict[str, Any]] = defaultdict(dict)

    def swap(self, leaving: TrialState, entering: TrialState) -> None:
        table, own = self._table, self._entries[leaving]
        if len(table) != self._size:
            new = table.keys() - self._shared
            own |= {name: table[name] for name in new if self._is_users(name)}
            self._shared |= new - own.keys()
        for name in own:
            table.pop(name, None)
        table.update(self._entries[entering])
        self._size = len(table)


class SharedProcess:
    """Make it before any of the user's code has run, other than a `preload`."""

    def __init__(self, source: str) -> None:
        """`source` names the module of the training function, which is copied even if it is installed."""
        self._package = None if source.endswith(".py") or source.startswith("sweepd_") else source.partition(".")[0]
        self._start = [get() for get, _ in _SETTINGS]
        self._preloaded = [module for name, module in [*sys.modules.items()] if self._is_users(name)]
        loggers = _Registry(logging.root.manager.loggerDict, self._is_users_logger)
        self._registries = loggers, _Registry(sys.modules, self._is_users)
        self._preloaded_state = self._fingerprint()
        self._threads = threading.enumerate()
        self.first = self._active = TrialState(os.dup(1), self._start)
        self._register = atexit.register
        atexit.register = self._register_exit_handler

    def new_state(self, log: int) -> TrialState:
        return TrialState(log, self._start)

    def enter(self, state: TrialState) -> None:
        if state is self._active:
            return
        before = self.capture()
        for registry in self._registries:
            registry.swap(before, state)
        self._active = state
        for (_, apply), old, new in zip(_SETTINGS, before.settings, state.settings, strict=True):
            if old != new:
                apply(new.copy() if type(new) is list else new)
        os.dup2(state.log, 1)
        os.dup2(state.log, 2)

    def capture(self) -> TrialState:
        """Brings the state of the trial that is running up to date."""
        state = self._active
        state.settings = [get() for get, _ in _SETTINGS]
        return state

    def check(self) -> None:
        """Raises `CannotFuse` if a trial has done something that the others would see."""
        threads = (each for each in threading.enumerate() if each not in self._threads)
        hooks = (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
        obstacles = {
            "it runs threads of its own": any(not type(each).__module__.startswith("tqdm") for each in threads),
            "it has a hook on all optimizers": any(is_users_module(getattr(it, "__module__", "")) for it in hooks),
            "it calls `fit` under `torch.autocast`": torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(),
            **{f"`{name}` has one run for each process": name in sys.modules for name in _ONE_RUN_PER_PROCESS},
        }
        if obstacle := next((why for why, is_met in obstacles.items() if is_met), None):
            raise CannotFuse(obstacle)
        self.check_preloaded()

    def check_preloaded(self) -> None:
        if not self._preloaded_state.is_whole:
            raise CannotFuse("its `preload` holds too many objects to be watched")
        if changed := self._fingerprint().change_from(self._preloaded_state):
            raise CannotFuse(f"it changes `{changed}`, which is preloaded, and so would be shared")

    def _is_users(self, name: str) -> bool:
        return name not in ("__main__", "__mp_main__") and (
            is_users_module(name) or name.partition(".")[0] == self._package
        )

    def _is_users_logger(self, name: str) -> bool:
        package = name.partition(".")[0]
        return package not in sys.modules or self._is_users(package)

    def _fingerprint(self) -> Fingerprint:
        found = ((module.__name__, *item) for module in self._preloaded for item in vars(module).items())
        return Fingerprint({f"{module}.{name}": it for module, name, it in found if not name.startswith("__")})

    def _register_exit_handler(self, function: Callable[..., object], /, *arguments: Any, **options: Any) -> Any:
        """The user's own handlers must run as their trial ends, before its files are stored."""
        if not self._is_users(sys._getframe(1).f_globals.get("__name__", "")):
            return self._register(function, *arguments, **options)
        self._active.exit_handlers.append(partial(function, *arguments, **options))
        return function
