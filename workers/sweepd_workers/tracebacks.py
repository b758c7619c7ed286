"""What was raised and where, in one form for an exception that was caught and for a traceback that was printed."""

import itertools
import os
import re
import traceback
from pathlib import Path
from typing import NamedTuple, Self

from sweepd import errors
from sweepd.text import shortened
from sweepd_workers.channel import Task

MESSAGE_WIDTH = 500

_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n((?>(?: .*\n)*))([\w.<>]+):? ?(.*)")
_FRAME = re.compile(r'^  File "(.+)", line (\d+)(?:,? in (.+))?(?:\n    (.+))?', re.MULTILINE)
_CURRENT_THREAD = re.compile(r"^Current thread .*\n((?: .*\n)*)", re.MULTILINE)
# What follows a printed error without belonging to it: a logger, a warning, a progress bar or the next traceback.
_OTHER_OUTPUT = re.compile(
    r"\[|[WEI]\d{4} |\d{4}-\d\d-\d\d|[a-z]+: |(INFO|WARNING|ERROR)\b|\S+:\d+: |.*\d%\||Traceback |Exception ignored"
)
_NATIVE_STACK = re.compile(r"^(Exception raised from |C\+\+ CapturedTraceback)", re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d")
_OUR_FOLDERS = (Path(errors.__file__).parent, Path(__file__).parent)


class Frame(NamedTuple):
    path: str
    line: int
    function: str
    source: str


class Raised(NamedTuple):
    kind: str
    message: str
    frames: list[Frame]  # the innermost last

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """A loader's worker or a pool sends its traceback along as text, and that has the line which failed."""
        stack = traceback.extract_tb(error.__traceback__)
        frames = [Frame(each.filename, each.lineno or 0, each.name, each.line or "") for each in stack]
        is_remote = type(error.__cause__).__name__.endswith("RemoteTraceback")
        for inner in cls.all_in(message_of(error.__cause__ if is_remote and error.__cause__ else error))[-1:]:
            return cls(inner.kind, message_of(error) if is_remote else inner.message, frames + inner.frames)
        return cls(type(error).__name__, message_of(error), frames)

    @classmethod
    def all_in(cls, output: str) -> list[Self]:
        return [
            cls(found[2].rpartition(".")[2], _whole_message(found[3], output[found.end() :]), _frames(found[1]))
            for found in _TRACEBACK.finditer(output)
        ]

    def describe(self, task: Task | None) -> str:
        message = one_line(task.shortened_paths(self.message) if task else self.message).rstrip(".:")
        return f"{self.kind}{place(self.frames, task)}: {message}".removesuffix(": ")


def message_of(error: BaseException) -> str:
    try:
        return str(error.args[0]) if isinstance(error, KeyError) and " " in str(error) else str(error)
    except Exception:  # the user's own `__str__`
        return ""


def one_line(message: str, width: int = MESSAGE_WIDTH) -> str:
    """All of its lines, since the first is often only a heading."""
    return shortened(" ".join(_NATIVE_STACK.split(message[: 20 * width])[0].split()), width)


def frames_at_crash(output: str) -> list[Frame]:
    """From the stacks that `faulthandler` prints as a process dies."""
    _, has_crashed, dump = output.rpartition("Fatal Python error: ")
    current = _CURRENT_THREAD.search(dump)
    return _frames(current[1] if current else dump)[::-1] if has_crashed else []


def own_frames(frames: list[Frame], task: Task) -> list[Frame]:
    """Those in the sweep's code; failing that, as with `code: null`, those outside the libraries."""
    files = [each for each in frames if each.path.endswith(".py") and not _LIBRARY.search(each.path)]
    placed = [each._replace(path=os.path.normpath(task.start_folder / each.path)) for each in files]
    shipped = [each for each in placed if task.shortened_paths(each.path) != each.path]
    return shipped or [each for each in placed if not any(map(Path(each.path).is_relative_to, _OUR_FOLDERS))]


def place(frames: list[Frame], task: Task | None) -> str:
    """The innermost line of the user's own code, as words that can follow a name."""
    if task and (own := own_frames(frames, task)):
        return f" at {task.shortened_paths(own[-1].path)}:{own[-1].line}"
    return ""


def _frames(text: str) -> list[Frame]:
    return [Frame(path, int(line), function, source) for path, line, function, source in _FRAME.findall(text)]


def _whole_message(first_line: str, rest: str) -> str:
    lines = rest[:10_000].splitlines()[1:]
    if not first_line.strip() or first_line.rstrip().endswith(":"):
        lines = list(itertools.dropwhile(lambda line: not line.strip(), lines))
    own = itertools.takewhile(lambda line: line.strip() and not _OTHER_OUTPUT.match(line), lines)
    return "\n".join([first_line, *own])
