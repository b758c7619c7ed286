"""Imports the function that a sweep's `run` names."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from sweepd.errors import InputError
from sweepd.text import did_you_mean
from sweepd.trial import Trial


def load_function(run: str, root: Path) -> Callable[[Trial], object]:
    """`root` is the code folder, or where the worker was started when the sweep ships no code."""
    source, _, name = run.rpartition(":")
    sys.argv = [source]  # so that a module that parses arguments as it loads gets its defaults
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    module = _import_file(root / source, root) if source.endswith(".py") else importlib.import_module(source)

    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"`{source}` has no function `{name}`{did_you_mean(name, functions)}")
    try:
        inspect.signature(function).bind("trial")
    except TypeError:
        raise InputError(f"`{name}` must take the trial as its one argument: `def {name}(trial):`.") from None
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError(
            f"`{name}` must be a plain function, with no `async` or `yield`; report through `trial.report`."
        )
    found: Callable[[Trial], object] = function
    return found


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
