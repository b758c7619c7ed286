"""Listens to libraries that have no extension point, without the script seeing any difference."""

from __future__ import annotations

import sys

from . import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_failed: set[object] = set()


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """A fault of the hook's becomes a note on the trial, and the script goes on."""

    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            if function not in _failed:
                _failed.add(function)
                channel.send(failure=f"{type(error).__name__} in {function.__qualname__}: {error}"[:500])
            return None

    return call


def wrap(
    owner: Any, name: str, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> None:
    """Has `before` and `after` called with the arguments of each call. They cannot change its result."""
    original = getattr(owner, name)
    first, last = before and guarded(before), after and guarded(after)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if first:
            first(*arguments, **options)
        try:
            result = original(*arguments, **options)
        except BaseException as error:
            hide_own_frame(error)
            raise
        if last:
            last(*arguments, **options)
        return result

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(wrapper, attribute, getattr(original, attribute))
    vars(wrapper).update(vars(original), __wrapped__=original)
    setattr(owner, name, wrapper)


def hide_own_frame(error: BaseException) -> None:
    """From Python 3.11 on, a bare `raise` after this leaves the traceback as it would be with no hook."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


class ImportWatcher:
    """A finder that finds nothing itself. It calls a module's listener once that module has been run."""

    def __init__(self, listeners: dict[str, Callable[[Any], None]]) -> None:
        self._listeners = {name: guarded(listener) for name, listener in listeners.items()}
        for name in set(listeners) & set(sys.modules):
            self._listeners.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._listeners:
            return None
        others: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in others:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if getattr(spec.loader, "name", None) == name:  # else other modules share the loader
                    self._listen(spec.loader, self._listeners[name])
                return spec
        return None

    @staticmethod
    def _listen(loader: Any, listener: Callable[[Any], None]) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            try:
                loader.exec_module(module)
            except BaseException as error:
                hide_own_frame(error)
                raise
            listener(module)

        loader.exec_module = exec_module
