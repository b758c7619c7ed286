"""Counts the autograd graphs that are still alive, the usual cause of a leak."""

import gc
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

MAX_NODES = 200_000  # this runs when memory is short
_RUNNING_TOTALS = ("AddBackward", "DivBackward", "MulBackward")


def live_graphs() -> int:
    """The most graphs that use one parameter and are otherwise apart. An unrolled RNN is one graph."""
    if (torch := sys.modules.get("torch")) is None:
        return 0
    users: Counter[Any] = Counter()
    try:
        found = [each for each in gc.get_referrers(torch.Tensor) if type(each) is torch.Tensor and each.grad_fn]
        seen: set[Any] = set()
        for root in (root for each in found for root in (_terms(each.grad_fn) if each.ndim == 0 else [each.grad_fn])):
            users.update(_parameters_if_apart(root, seen))
    except (MemoryError, RuntimeError):
        pass
    return max(users.values(), default=0)


def _terms(total: Any) -> Iterator[Any]:
    """What `total += loss` has added up."""
    waiting = [total]
    seen: set[Any] = set()
    while waiting and len(seen) < MAX_NODES:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node.name().startswith(_RUNNING_TOTALS):
                waiting += [earlier for earlier, _ in node.next_functions]
            else:
                yield node


def _parameters_if_apart(root: Any, seen: set[Any]) -> set[Any]:
    """Those that `root` reaches, or none if it shares a node with a graph that has been seen."""
    own, parameters, is_apart, waiting = set(), set(), True, [root]
    while waiting and len(seen) < MAX_NODES:
        node = waiting.pop()
        if hasattr(node, "variable"):
            parameters.add(node)
        elif node in seen:
            is_apart &= node in own
        elif node is not None:
            seen.add(node)
            own.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return parameters if is_apart else set()
