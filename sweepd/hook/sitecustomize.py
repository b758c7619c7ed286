"""What Python imports as it starts. Any version can parse this file."""

import os
import sys


def _start():  # type: () -> None
    loaded = set(sys.modules)
    try:
        if sys.version_info >= (3, 7):
            __import__("_sweepd_hook.start", fromlist=["start"]).start()
    except Exception:  # the worker notes that it never heard from the hook
        pass
    for name in set(sys.modules) - loaded:
        if not name.startswith("_sweepd_hook"):
            del sys.modules[name]


def _give_way():  # type: () -> None
    """To the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = own


if __name__ == "sitecustomize":
    _start()
    _give_way()
