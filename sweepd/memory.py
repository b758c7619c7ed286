"""Recognises running out of memory, which each allocator reports in its own way."""

import errno
import re
from collections.abc import Iterator

_HOST = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
)
_DEVICE = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
)
_REQUEST = re.compile(r"(?:[Tt]ried|Unable) to allocate (?:(\d+) bytes|([\d.]+ [KMGTPE]iB))")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then what it was raised from or during."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def out_of_memory_reason(error: BaseException) -> str | None:
    """One sentence if `error` comes of running out of memory, else None."""
    for cause in causes(error):
        if memory := _exhausted_memory(cause):
            return (
                f"Ran out of {memory} memory{_request(str(cause))}; try a smaller batch size with more "
                "accumulation steps, or a smaller model."
            )
    return None


def _exhausted_memory(error: BaseException) -> str | None:
    text = str(error) if isinstance(error, RuntimeError) else ""
    no_memory = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if no_memory or isinstance(error, MemoryError) or any(sign in text for sign in _HOST):
        return "host"
    if type(error).__name__ == "OutOfMemoryError" or any(sign in text for sign in _DEVICE):
        return "GPU"
    return None


def _request(text: str) -> str:
    match = _REQUEST.search(text)
    if match is None:
        return ""
    if match[2]:
        return f" when asking for {match[2]}"
    mebibytes = int(match[1]) / 2**20
    return f" when asking for {f'{mebibytes:.1f} MiB' if mebibytes < 1024 else f'{mebibytes / 1024:,.1f} GiB'}"
