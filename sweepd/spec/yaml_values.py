"""Values from YAML's nodes, and back to YAML.

PyYAML only parses. Its own scalar rules are YAML 1.1's, where `1e-5` is text, `no` is false, `010` is
eight and a repeated key silently wins, so the values are built here. Only a W&B file gets those rules.
"""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from sweepd.errors import SpecError
from sweepd.spec.mistakes import MAX_MISTAKES, Key, Mistake
from sweepd.spec.pasting import as_typed

MAX_VALUES = 100_000  # after aliases are expanded

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_WORDS: dict[str, Any] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL", "None"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **{word: float(word.replace(".", "")) for word in [".inf", "-.inf", ".Inf", ".nan", ".NaN"]},
}
_UNTAGGED = "untagged"
_NO_TAGS = "YAML tags are not supported; remove the tag."
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+,[0-9]+(?:[eE][-+]?[0-9]+)?")


def compose(text: str) -> yaml.Node | None:
    root: yaml.Node | None = yaml.compose(text, _Composer)
    return root


def read_value(text: str, key: str, *, keeps_plus: bool = False) -> Any:
    """One value from the command line, by the same rules as in a file. With `keeps_plus`, `+20` stays text."""
    builder = (_AdditionBuilder if keeps_plus else Builder)(Path(key))
    try:
        root = compose(text)
        value = None if root is None else builder.build(root, ())
    except (yaml.YAMLError, RecursionError):
        raise SpecError(
            f"{key}: its value is not valid YAML; check the brackets, and quote it for the shell."
        ) from None
    if builder.mistakes:
        raise SpecError("\n".join(mistake.at(key) for mistake in builder.mistakes))
    return value


def as_yaml(content: Any, *, flow: bool = False, inline: bool = False) -> str:
    """Text that reads back the same, here and in PyYAML. With `flow`, the innermost lists and mappings take a line;
    with `inline`, all do."""
    style = True if inline else None if flow else False
    return yaml.dump(
        content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000, default_flow_style=style
    )


class _Composer(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNTAGGED


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        looks_otherwise = text in _WORDS or _FLOAT.fullmatch(text) or "," in text or as_typed(text) != text
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if looks_otherwise else None)


_Dumper.add_representer(str, _Dumper.represent_text)


class Builder:
    def __init__(self, path: Path) -> None:
        self.lines: dict[Key, int] = {}
        self.doubts: list[Mistake] = []
        self.mistakes: list[Mistake] = []  # after which the rest can still be read
        self._path = path
        self._values = 0

    def build(self, node: yaml.Node, key: Key) -> Any:
        self.lines.setdefault(key, node.start_mark.line + 1)
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(node, key[:1], f"the file expands to more than {MAX_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, key)
        if node.tag != _UNTAGGED:
            self._note(key, _NO_TAGS)
        if node.flow_style:  # type: ignore[attr-defined]
            self._check_commas(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*key, index)) for index, item in enumerate(node.value)]
        return self._mapping(node, key)

    def _mapping(self, node: yaml.Node, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            if not isinstance(name, str):
                raise self._error(name_node, key, "expected a word as the key.")
            if name == "<<":
                for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._error(source, key, "expected a mapping to merge.")
                    merged = self.build(source, key) | merged
            else:
                if name in own:
                    self._repeated((*key, name))
                self.lines[*key, name] = name_node.start_mark.line + 1
                own[name] = self.build(value_node, (*key, name))
        return merged | own

    def _scalar(self, node: yaml.ScalarNode, key: Key) -> Any:
        text: str = node.value
        tag = node.tag.rpartition(":")[2]
        if tag not in (_UNTAGGED, "str", "int", "float"):
            self._note(key, _NO_TAGS)
        always_text = key == ("name",) or (len(key) == 2 and key[0] == "env")  # `1.10` must not become 1.1
        if always_text or tag == "str" or (node.style and tag == _UNTAGGED):
            return text
        if key[:1] == ("command",) and len(key) == 2:
            return text
        if _DECIMAL_COMMA.fullmatch(text):
            self._note(key, _comma_advice(text))
        if _INTEGER.fullmatch(text) and tag != "float" and len(text) < 100:
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text, text)

    def _repeated(self, key: Key) -> None:
        self._note(key, f"this key is also on line {self.lines[key]}; remove one.")

    def _check_commas(self, node: yaml.Node, key: Key) -> None:
        """In brackets, `0,001` would be two numbers. `[16,32]`, with no space after any comma, is."""
        items = [each for item in node.value for each in (item if isinstance(item, tuple) else [item])]
        plain = [each for each in items if isinstance(each, yaml.ScalarNode) and each.value and not each.style]
        joints = [(f"{a.value},{b.value}", b.start_mark.index - a.end_mark.index) for a, b in itertools.pairwise(plain)]
        is_spaced = isinstance(node, yaml.MappingNode) or any(gap > 1 for _, gap in joints)
        for text, gap in joints:
            is_suspect = re.search(r",0[0-9]", text) or (is_spaced and re.match(r"-?[0-9],", text))
            if gap == 1 and is_suspect and _DECIMAL_COMMA.fullmatch(text):
                self._split_by_comma(key, text)
                return

    def _split_by_comma(self, key: Key, text: str) -> None:
        self._note(key, _comma_advice(text))

    def _note(self, key: Key, message: str) -> None:
        if len(self.mistakes) < MAX_MISTAKES:
            self.mistakes.append(Mistake(key, message))

    def _error(self, node: yaml.Node, key: Key, message: str) -> SpecError:
        return SpecError(Mistake(key, message).at(f"{self._path}:{node.start_mark.line + 1}"))


class _AdditionBuilder(Builder):
    def _scalar(self, node: yaml.ScalarNode, key: Key) -> Any:
        return node.value if node.value.startswith("+") else super()._scalar(node, key)


class WandbBuilder(Builder):
    """YAML 1.1, as W&B's client reads it."""

    def _scalar(self, node: yaml.ScalarNode, key: Key) -> Any:
        loader = yaml.SafeLoader("")
        tag = (
            loader.resolve(yaml.ScalarNode, node.value, (not node.style, False)) if node.tag == _UNTAGGED else node.tag
        )
        if tag.rpartition(":")[2] not in ("null", "bool", "int", "float"):
            return node.value
        try:
            return loader.construct_object(yaml.ScalarNode(tag, node.value))
        except (ValueError, KeyError, IndexError, OverflowError, yaml.YAMLError):
            self._note(key, "this is not a number that YAML can read; correct it, or quote it.")
            return node.value

    def _repeated(self, key: Key) -> None:
        self.doubts.append(Mistake(key, f"this key is also on line {self.lines[key]}; as in W&B, the last one wins."))

    def _split_by_comma(self, key: Key, text: str) -> None:
        self.doubts.append(Mistake(key, "a comma here parts two numbers; for a fraction, write a decimal point."))


def _comma_advice(text: str) -> str:
    return f"`{text}` has a comma; write a decimal point, or a space after the comma in a list, or quotes for text."
