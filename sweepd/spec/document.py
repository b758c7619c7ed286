"""Reads YAML, JSON or TOML into plain data, and remembers the line of every key."""

import codecs
import contextlib
import json
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sweepd.errors import SpecError
from sweepd.spec.mistakes import Key, Mistake
from sweepd.spec.pasting import as_typed
from sweepd.spec.yaml_values import Builder, WandbBuilder, compose

MAX_FILE_BYTES = 1_000_000


@dataclass
class Document:
    """A sweep as it was written: in a file, or as a mapping, which has no lines."""

    content: Any
    path: Path | None = None
    lines: dict[Key, int] = field(default_factory=dict)
    doubts: list[Mistake] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)  # found so far; they are raised together

    def cite(self, mistake: Mistake) -> str:
        """`sweep.yaml:5: parameters.lr.min: ...`"""
        return mistake.at(f"{self.path}:{self._line(mistake)}" if self.path else "")

    def error(self, *mistakes: Mistake) -> SpecError:
        return SpecError("\n".join(map(self.cite, sorted(mistakes, key=self._line))))

    def raise_mistakes(self) -> None:
        if self.mistakes:
            raise self.error(*dict.fromkeys(self.mistakes))

    def is_faulty(self, *key: str | int) -> bool:
        """Whether a mistake has been found at this key, or below it."""
        return any(mistake.key[: len(key)] == key for mistake in self.mistakes)

    def _line(self, mistake: Mistake) -> int:
        known: Key = ()
        for part in mistake.key:  # passes over keys that a short form implies, such as `values`
            in_groups = tuple(word for name in str(part).split(".") for word in ("parameters", name))[1:]
            known = next((key for key in ((*known, part), (*known, *in_groups)) if key in self.lines), known)
        return self.lines.get(known, 1)


def read_document(path: Path) -> Document:
    return parse_document(_read_text(path), path)


def is_for_wandb(keys: Collection[object]) -> bool:
    """Whether a sweep with these keys at its top is in W&B's format."""
    theirs, ours = ("method", "program", "run_cap", "early_terminate"), ("run", "search", "budget")
    is_certain = "method" in keys and "program" in keys
    return is_certain or (any(key in keys for key in theirs) and not any(key in keys for key in ours))


def parse_document(text: str, path: Path) -> Document:
    text = as_typed(text)
    if path.suffix.lower() == ".toml" or re.match(r"(?>(?:\s|#.*\n)*)[\w-]+ *=", text):
        return _parse_toml(text, path)
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        text = _json_as_yaml(text)
    try:
        root = compose(text)
        if root is None:
            raise SpecError(f"{path}:1: the file is empty; a sweep needs `run` or `command`, and `parameters`.")
        keys = [key.value for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
        builder = (WandbBuilder if is_for_wandb(keys) else Builder)(path)
        return Document(builder.build(root, ()), path, builder.lines, builder.doubts, builder.mistakes)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(f"{path}:{line}: there is a control character here; remove it.") from None
    except RecursionError:
        raise SpecError(f"{path}: it is nested too deeply, or an alias refers to itself.") from None


def _json_as_yaml(text: str) -> str:
    """YAML reads all of JSON but its tabs, and the pairs of escapes that stand for one character."""
    pairs = r'"(?>(?:[^"\\]++|\\.)*)"'
    return re.sub(pairs, lambda it: _quoted(json.loads(it[0])) if "\\ud" in it[0].lower() else it[0], text).replace(
        "\t", " "
    )


def _quoted(text: str) -> str:
    return yaml.dump(text, default_style='"', width=MAX_FILE_BYTES).strip()


def _parse_toml(text: str, path: Path) -> Document:
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = "".join(re.findall(r"at line (\d+)", str(error))[-1:]) or "1"
        fix = "check the quotes, and write numbers with a decimal point; TOML has no null"
        raise SpecError(f"{path}:{line}: not valid TOML ({str(error).partition(' (at')[0]}); {fix}.") from None
    lines: dict[Key, int] = {}
    table: Key = ()
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r'\s*(\[*)([\w."-]+) *[\]=]', line):
            key = (*(() if match[1] else table), *match[2].replace('"', "").split(".")[:20])
            table = key if match[1] else table
            lines |= {key[:depth]: number for depth in range(1, len(key) + 1) if key[:depth] not in lines}
    return Document(content, path, lines)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}. Give the path of a sweep file.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise SpecError(f"{path}: larger than {MAX_FILE_BYTES:,} bytes. Give the path of a sweep file.")
    try:
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8.") from None


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> SpecError:
    # An unclosed bracket or quote is noticed lines later than where it was opened.
    unclosed = any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    line = mark.line if mark else 0
    written = "".join(text.splitlines()[line : line + 1])
    fix = "use spaces, not tabs" if "\t" in written else "check the indentation, colons, brackets and quotes"
    if re.search(r"[\[,].*\{\w+\}|: \{\w+\} ", written):
        fix = "put quotes around an argument that has braces"
    if fence := re.search(r"^ *```", text, re.MULTILINE):
        line, fix = text.count("\n", 0, fence.start()), "remove the code fence"
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return SpecError(f"{path}:{line + 1}: not valid YAML ({problem}); {fix}.")
