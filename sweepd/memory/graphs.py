"""Counts the autograd graphs that are still alive, the usual cause of a leak."""

import gc
import sys
from collections import Counter
from typing import Any

MAX_NODES = 200_000  # this runs when memory is short


def live_graphs() -> int:
    """How many forward passes are being kept: each one uses every parameter that it reaches at least once."""
    if (torch := sys.modules.get("torch")) is None:
        return 0
    uses: Counter[Any] = Counter()
    try:
        seen = {item.grad_fn for item in gc.get_referrers(torch.Tensor) if type(item) is torch.Tensor} - {None}
        waiting = list(seen)
        while waiting and len(seen) < MAX_NODES:
            for node, _ in waiting.pop().next_functions:
                if hasattr(node, "variable"):
                    uses[node] += 1
                elif node is not None and node not in seen:
                    seen.add(node)
                    waiting.append(node)
    except (MemoryError, RuntimeError):
        pass
    # The least used, since a recurrent layer is used many times in one pass.
    return min((count for node, count in uses.items() if isinstance(node.variable, torch.nn.Parameter)), default=0)
