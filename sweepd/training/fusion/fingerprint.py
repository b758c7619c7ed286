"""Summarizes the Python state that code can reach, to tell whether it has changed, or equals another trial's."""

import functools
import gc
import hashlib
import logging
import os
import random
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from sweepd import current

MAX_OBJECTS = 100_000  # about a fifth of a second
LARGE_BYTES = 2**22  # a larger array is hashed once, and then only sampled

Parts = Iterable[tuple[str, object]]

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, np.generic, np.dtype, torch.dtype)
_PLAIN = {type(None), bool, int, float, str}
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_OWN_PACKAGES = ("sweepd", "sweepd_workers")
_large_digests: dict[object, tuple[object, bytes]] = {}  # each with its array, which keeps the address from reuse


class Fingerprint:
    """A token for each object that can be reached from `roots`, by the expression that reaches it.

    The user's functions and classes are followed into their closures and globals. Those of libraries are only named.
    The tensors in `weights` count by their identity, since training changes them.
    """

    def __init__(
        self, roots: Mapping[str, object], weights: Iterable[torch.Tensor] = (), most: int = MAX_OBJECTS
    ) -> None:
        """Beyond `most` objects, the farthest are left out."""
        self.held_weight: str | None = None  # a reference to one of `weights` that does not go through its module
        self._weights = {id(each) for each in weights}
        self._tokens: dict[str, object] = {}
        seen: dict[int, tuple[str, object]] = {}
        self._most, self._owners, self.array_bytes = most, set[int](), 0
        waiting = deque(roots.items())
        while waiting and len(self._tokens) < most:
            path, item = waiting.popleft()
            if isinstance(item, _ATOMS):
                self._tokens[path] = repr(item)
            elif id(item) in seen:
                self._tokens[path] = "same as", seen[id(item)][0]
            else:
                seen[id(item)] = path, item
                self._tokens[path], parts = self._describe(path, item)
                waiting += parts
                self._add_owner(item)
        self.is_whole, self.objects = not waiting, len(self._tokens)

    def change_from(self, other: "Fingerprint") -> str | None:
        """Returns an expression whose value differs, if there is one."""
        if self._tokens == other._tokens:
            return None
        paths = self._tokens.keys() | other._tokens.keys()
        return min((it for it in paths if self._tokens.get(it, ...) != other._tokens.get(it, ...)), key=len)

    def overlaps(self, other: "Fingerprint") -> bool:
        """Says whether both may reach some one thing that can be changed."""
        return not (self.is_whole and other.is_whole and self._owners.isdisjoint(other._owners))

    def _add_owner(self, item: Any) -> None:
        """A view stands for the memory that it shares with others."""
        if isinstance(item, torch.Tensor | np.ndarray):
            self.array_bytes += item.nbytes if id(item) not in self._weights and _is_dense(item) else 0
            while isinstance(item, np.ndarray) and isinstance(item.base, torch.Tensor | np.ndarray):
                item = item.base
            if _is_dense(item):
                self._owners.add(
                    item.ctypes.data if isinstance(item, np.ndarray) else item.untyped_storage().data_ptr()
                )
        elif not isinstance(item, tuple | ModuleType | BuiltinFunctionType | FunctionType | type):
            self._owners.add(id(item))

    def _describe(self, path: str, item: Any) -> tuple[object, Parts]:
        kind = type(item)
        if isinstance(item, torch.Tensor | np.ndarray):
            if id(item) not in self._weights:
                return digest(item), ()
            self.held_weight = self.held_weight or path
            return id(item), ()
        if isinstance(item, nn.Module):
            return self._describe_module(path, item)
        if isinstance(item, FunctionType):
            return _describe_function(path, item)
        if isinstance(item, type):
            bases = filter(lambda it: is_users_module(it.__module__), item.__mro__)
            members = ((name, it) for base in bases for name, it in vars(base).items() if name not in _BOOKKEEPING)
            return item.__qualname__, [(f"{item.__name__}.{name}", it) for name, it in dict([*members][::-1]).items()]
        if isinstance(item, ModuleType | BuiltinFunctionType | logging.Logger):
            return getattr(item, "__name__", "") not in _OWN_PACKAGES or id(current.trial), ()
        if isinstance(item, torch.device):
            return str(item), ()
        if (state := _generator_state(item)) is not None:
            return state, ()
        if isinstance(item, dict):  # not through `items`, since a trial's `params` would count as read
            return len(item), [*((f"{path}[{key!r}]", it) for key, it in dict.items(item)), *_attributes(path, item)]
        if isinstance(item, list | tuple | set | frozenset):
            if {*map(type, item)} <= _PLAIN:
                return repr([*item]), ()
            return len(item), [(f"{path}[{place}]", each) for place, each in enumerate(islice(item, self._most))]
        if isinstance(item, Iterator) and not hasattr(
            item, "write"
        ):  # its state cannot be seen, so it may have changed
            return object(), ()
        inner = [] if hasattr(item, "__dict__") and not callable(item) else gc.get_referents(item)
        if kind.__module__.partition(".")[0] in _OWN_PACKAGES or not (inner or hasattr(item, "__dict__")):
            return id(item), ()
        return None, [*((f"{path}<{place}>", each) for place, each in enumerate(inner)), *_attributes(path, item)]

    def _describe_module(self, path: str, module: nn.Module) -> tuple[object, Parts]:
        parts = {name: it for name, it in vars(module).items() if it is not None and name not in _MODULE_TABLES}
        parts = {name: it for name, it in parts.items() if not (isinstance(it, dict | set) and not it)}
        tensors = {**module._parameters, **module._buffers}
        parts |= {name: it for name, it in tensors.items() if id(it) not in self._weights} | module._modules
        own = [(name, id(it), it.requires_grad) for name, it in tensors.items() if it is not None and name not in parts]
        return own, [(f"type({path})", type(module)), *((f"{path}.{name}", it) for name, it in parts.items())]


_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "training")  # `fit` puts the mode back
_BOOKKEEPING = ("__dict__", "__weakref__", "__annotations__", "__slotnames__", "_abc_impl", "__dataclass_fields__")


def is_users_module(name: str | None) -> bool:
    """Says whether a module is Python source from outside the installed libraries."""
    known = getattr(sys.modules.get(name or ""), "__dict__", {})
    place = known.get("__file__") or next(iter(known.get("__path__") or ()), "")
    return _is_users_place(place) and (name or "").partition(".")[0] not in _OWN_PACKAGES


def digest(array: Any) -> object:
    """Stands for the contents of a tensor or an array."""
    if not _is_dense(array):
        return id(array)
    is_numpy, shape = isinstance(array, np.ndarray), (tuple(array.shape), str(array.dtype))
    key: tuple[object, ...] = (array.ctypes.data, array.strides) if is_numpy else (array.data_ptr(), array.stride())
    if isinstance(array, np.memmap) and array.mode == "r" and array.filename and array.nbytes > LARGE_BYTES:
        whole = array.base if isinstance(array.base, np.memmap) else array
        return *shape, os.path.realpath(array.filename), array.offset + array.ctypes.data - whole.ctypes.data, key[1]
    if array.nbytes <= LARGE_BYTES:
        return *shape, _hash(array)
    sample = _hash(array[:: max(len(array) // 64, 1)])
    key = *key, *shape, sample, getattr(array, "_version", 0)
    if key not in _large_digests:
        _large_digests[key] = array, _hash(array)
    return *shape, _large_digests[key][1]


def _is_dense(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return not array.dtype.hasobject
    return array.layout == torch.strided and not (array.is_nested or array.is_meta or nn.parameter.is_lazy(array))


def _hash(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha1(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, usedforsecurity=False).digest()


@functools.cache
def _is_users_place(place: str) -> bool:
    return os.path.isabs(place) and not place.startswith(_LIBRARIES) and not place.endswith((".so", ".pyd"))  # noqa: PTH117


def _attributes(path: str, item: object) -> Parts:
    attributes = getattr(item, "__dict__", {})
    return [(f"type({path})", type(item)), *((f"{path}.{name}", it) for name, it in attributes.items())]


def _describe_function(path: str, function: FunctionType) -> tuple[object, Parts]:
    parts = [(f"{path}.{name}", it) for name, it in vars(function).items()]  # with what a decorator has wrapped
    if not _is_users_place(function.__code__.co_filename) or function.__module__.partition(".")[0] in _OWN_PACKAGES:
        is_about_trial = function.__module__ == current.__name__
        return (function.__module__, function.__qualname__, is_about_trial and id(current.trial)), parts
    code, names = function.__code__, _names_in(function.__code__)
    cells = zip(code.co_freevars, map(gc.get_referents, function.__closure__ or ()), strict=True)
    reached = [(name, value) for name, contents in cells for value in contents]
    reached += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for name, module in reached:  # which grows as it is read, for `package.module.name`
        if isinstance(module, ModuleType) and is_users_module(module.__name__) and name.count(".") < 4:
            reached += [(f"{name}.{each}", vars(module)[each]) for each in names if each in vars(module)]
    parts += [(f"{path}: {name}", value) for name, value in reached]
    parts += [(f"{path}.__defaults__", (function.__defaults__, function.__kwdefaults__))]
    reads_environment = not {"environ", "getenv"}.isdisjoint(names)
    return (code.co_qualname, code.co_firstlineno, code.co_code, reads_environment and id(current.trial)), parts


@functools.cache
def _names_in(code: CodeType) -> Collection[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return sorted({*code.co_names, *inner})


def _generator_state(item: object) -> object:
    if isinstance(item, torch.Generator):
        return digest(item.get_state())
    if isinstance(item, np.random.Generator):
        return repr(item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return repr(item.get_state()[2:]), digest(item.get_state()[1])  # type: ignore[index]
    return item.getstate() if type(item) is random.Random else None
