"""Explains a file or a module that the code finds when it is run by hand, but not in a trial's copy of its folder."""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sweepd.shipping import is_secret
from sweepd_workers.channel import Task
from sweepd_workers.tracebacks import Frame, own_frames

_PATH = re.compile(r"""(?<![^\s'"`(\[=])(?:\.\./|\./|/)[^\s'"`,;:)\]]+""")


def missing_file_advice(text: str, task: Task, *, is_import: bool) -> str | None:
    """`text` is the error's message."""
    data = task.assignment.data
    for link, target in data.items():
        if _mentions(text, link) and not Path(target).exists():
            return f"this worker has no {target}, so copy or mount the data there"
    for path in task.left_out:
        name = path.rstrip("/")
        spellings = {name, os.path.relpath(task.working_folder / name, task.start_folder)}
        modules = {each.removesuffix(".py").replace("/", ".") for each in spellings if is_import}
        if any(_mentions(text, each) for each in spellings | modules):
            if is_secret(Path(name).name):
                return f"`{name}` is never shipped, so set its variables under `env`"
            if is_import or not path.endswith("/"):
                return f"`{name}` is ignored and was not shipped, so add the line `!/{path}` to .sweepdignore"
            return f"`{name}` is ignored and was not shipped, so {_add_to_data(data, name)}"
    if not is_import and (outside := next(_neighbours_named(text, task), None)):
        return f"it lies outside the code folder, so {_add_to_data(data, outside)}"
    return None


def missing_module_advice(frames: list[Frame], task: Task) -> str:
    install = "install it in the worker's Python environment"
    for file in _files_involved(frames, task) if task.assignment.code else ():
        if levels := _levels_above_code(file, task):
            parent = "/".join([".."] * levels)
            return (
                f"{task.shortened_paths(str(file))} extends `sys.path` beyond the code folder, which alone is shipped, "
                f"so set `code: {parent}` in the sweep file (or, if it is a package, {install})"
            )
    return install


def _neighbours_named(text: str, task: Task) -> Iterator[str]:
    """The folders beside or above the code that the paths in `text` lead to, be they relative or from `__file__`."""
    code = task.working_folder
    for written in _PATH.findall(text):
        if written.startswith("/") and not Path(written).is_relative_to(code.parent):
            continue
        parts = Path(os.path.relpath(task.start_folder / written, code)).parts
        outside = Path(*parts[: parts.count("..") + 1])
        is_linked = any(Path(*parts).is_relative_to(link) for link in task.assignment.data)
        if ".." in parts and outside.name != ".." and not is_linked:
            yield str(outside)


def _files_involved(frames: list[Frame], task: Task) -> Iterator[Path]:
    """Those of the traceback, and the modules beside them that they import, such as an `_init_paths`."""
    for file in dict.fromkeys(Path(frame.path) for frame in own_frames(frames, task)):
        yield file
        imports = (each for node in _nodes(file) if isinstance(node, ast.Import) for each in node.names)
        yield from (file.with_name(f"{each.name}.py") for each in imports)


def _levels_above_code(file: Path, task: Task) -> int:
    """How far above the code folder the entries reach that `file` adds to `sys.path`."""
    nodes, levels = _nodes(file), 0
    names = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    for node in nodes:
        if isinstance(node, ast.Call) and re.fullmatch(r"sys\.path\.(append|insert|extend)", ast.unparse(node.func)):
            entry = "".join(_written_out(argument, names) for argument in node.args[-1:])
            steps = len(re.findall(r"(?<!\.)\.\.(?!\.)|\.parent\b|\bdirname\(|\bpardir\b", entry))
            steps += sum(int(index) + 1 for index in re.findall(r"\.parents\[(\d+)\]", entry))
            origin = file if "__file__" in entry else task.start_folder
            reached = os.path.relpath(origin.joinpath(*[".."] * steps), task.working_folder)
            levels = max(levels, Path(reached).parts.count(".."))
    return levels


def _written_out(node: ast.expr, names: Mapping[str, ast.expr]) -> str:
    """Its source, followed by that of each variable in it."""
    used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} & names.keys()
    others = {name: value for name, value in names.items() if name not in used}
    return " ".join([ast.unparse(node), *(_written_out(names[name], others) for name in used)])


def _nodes(file: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return []


def _add_to_data(data: Mapping[str, str], path: str) -> str:
    return f"add `{path}` to `data` in the sweep file" if data else f"add `data: [{path}]` to the sweep file"


def _mentions(text: str, path: str) -> bool:
    return re.search(rf"(?<![\w.-]){re.escape(path)}(?![\w-])", text) is not None
