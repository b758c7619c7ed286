"""Drafts a sweep file for a script, from its source and its parser."""

import ast
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweepd.hook.names import gist
from sweepd.hook.parsers import Option
from sweepd.scripts.flags import UNKNOWN, ask_parser, flags_of, literal, read_program
from sweepd.scripts.printed import PrintedMetrics
from sweepd.spec import Metric
from sweepd.spec.advice import looks_like_loss
from sweepd.spec.command import escaped
from sweepd.spec.values import is_number
from sweepd.spec.yaml_format import as_yaml
from sweepd.text import printable

MAX_OPTIMIZERS = 6  # more choices than this are not swept by default; a guess
MAX_PATH_DEPTH = 8

_DEFAULT_SPACE = {"lr": {"min": 1e-5, "max": 0.1, "log": True}, "batch_size": [16, 32, 64, 128]}
_FIELDS = re.compile(r"\{[^{}]*\}|%[-+ 0-9.]*[dfegs]")
_HIGHER_IS_BETTER = re.compile(r"(acc|f1|auc|auroc|bleu|rouge|m?iou|dice|m?ap|reward|return|psnr|ssim|ndcg)\d*")
_LENGTH = re.compile(r"(max|num|n|total)_?(steps|iters?|iterations|epochs?)|epochs|steps")
_RESUME = re.compile(r"resume(_from)?(_(checkpoint|ckpt|path|training))?|(load|from)_(checkpoint|ckpt)|restore")
_OTHER_PARSERS = {"tyro", "fire", "absl", "draccus", "pyrallis"}
_PARSING = re.compile(r"parse_\w*args\w*|LightningCLI")


class Program:
    """A script, together with the local files that it uses."""

    def __init__(self, script: Path) -> None:
        self.script = script
        self.sources = read_program(script)
        self.nodes = [node for source in self.sources for node in ast.walk(source)]
        imported = {alias.name for node in self.nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module or "" for node in self.nodes if isinstance(node, ast.ImportFrom)}
        self.packages = {module.partition(".")[0] for module in imported}
        self.names = {getattr(node, "id", None) or getattr(node, "attr", "") for node in self.nodes}
        self.statements = self.sources[0].body if self.sources else []

    @property
    def function(self) -> str | None:
        functions = (node for node in self.statements if isinstance(node, ast.FunctionDef))
        return next((it.name for it in functions if [each.arg for each in it.args.args] == ["trial"]), None)

    @property
    def has_parser(self) -> bool:
        is_parsing = any(map(_PARSING.fullmatch, self.names)) or self.packages & {"click", "typer"}
        return bool(is_parsing) and not (self.function or "hydra" in self.packages)

    @property
    def reads_flags(self) -> bool:
        return "argv" in self.names or bool(self.packages & _OTHER_PARSERS)

    def values_of(self, name: str) -> Iterator[ast.expr]:
        """Yields what is assigned to a name anywhere, and its defaults as an argument."""
        for node in self.nodes:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                yield node.value
            elif isinstance(node, ast.arguments):
                pairs = zip(reversed(node.args), reversed(node.defaults), strict=False)
                yield from (default for argument, default in pairs if argument.arg == name)

    def constants(self) -> list[Option]:
        """Returns the top-level or dataclass constants as options, for a script that reads flags in its own way."""
        classes = [node for node in self.nodes if isinstance(node, ast.ClassDef) and node.decorator_list]
        fields = [node for each in classes for node in each.body]
        values: dict[str, Any] = {}
        for node in fields if self.packages & _OTHER_PARSERS else self.statements if self.reads_flags else ():
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    if isinstance(literal(value), int | float | str) and not name.startswith("_"):
                        values.setdefault(name, literal(value))
        return [Option([f"--{name}"], name, value, takes="one") for name, value in values.items()]


def draft(script: Path, folder: Path) -> str:
    """Returns a sweep file to be saved in `folder`. If the script has a parser, it is run with `--help`."""
    program = Program(script)
    options = ask_parser(script) if program.has_parser and os.name == "posix" else []
    options = options or [option for source in program.sources for option in flags_of(source)]
    constants = [] if options else program.constants()
    if program.function and program.names & {"suggest_float", "suggest_int", "suggest_categorical"}:
        return _for_objective(program, folder)
    seen = _likely_metric(program)
    metric = seen or Metric().name
    goal = "minimize" if looks_like_loss(metric) else "maximize"
    lines = [
        "# `sweepd run sweep.yaml --try` tries this out; `sweepd run sweep.yaml` runs it.",
        *_how_to_run(program, folder, options, has_constants=bool(constants)),
        *_how_to_resume(program, options),
        "",
        "# What ranks the trials: a name that the code prints, logs or reports." + " This one is a guess." * (not seen),
        f"metric: {_flow({'name': metric, 'goal': goal})}",
        "",
        "# Each is a range, a list of choices, or a constant.",
        "parameters:",
        *_parameter_lines(options or constants),
        "",
        "budget: {trials: 30}  # or {time: 8h}, or {full_trainings: 10}",
    ]
    if any(isinstance(it, ast.Call) and ast.unparse(it.func) == "trial.fit" for it in program.nodes):
        lines.append("# fuse: auto  # for a grid or a random search of a small model: trains many trials as one")
    if _seems_endless(program, options or constants):
        lines.append("resources: {time: 10m}  # for each trial, since the script seems to train until it is stopped")
    return "\n".join(lines) + "\n"


def _how_to_run(program: Program, folder: Path, options: list[Option], *, has_constants: bool) -> Iterator[str]:
    name = Path(os.path.relpath(program.script, folder)).as_posix()
    if program.function:
        yield as_yaml({"run": f"{name}:{program.function}"}).strip()
        return
    if folders := _code_and_cwd(program, folder):
        name = program.script.name
    words = ["python", escaped(shlex.quote(name))]
    if needed := [option for option in options if option.is_required and not _space_for(option)]:
        yield f"# The script needs these; fill them in: {printable(', '.join(it.spelling for it in needed))}."
        words += [
            ("" if it.is_positional else f"{it.spelling}=") + re.sub(r"\W", "_", it.name.upper()) for it in needed
        ]
    if "hydra" in program.packages:
        yield "# {args:hydra} passes each parameter as an override, so name them as the config does: optimizer.lr."
        words.append("{args:hydra}")
    elif has_constants:
        yield "# {args:plain} passes each parameter as --name=value, to override the script's own constants."
        words.append("{args:plain}")
    elif options or program.reads_flags or not program.packages & {"wandb", "sweepd"}:
        yield "# {args} passes each parameter as a flag; {lr} would pass just that value."
        if program.sources and not (options or program.reads_flags):
            yield '# The script seems to read no flags; it can take a value with `sweepd.params(lr=1e-3)["lr"]`.'
        words.append("{args}")
    yield as_yaml({"command": " ".join(words), **folders}).strip()
    if "wandb" in program.packages:
        yield "wandb: stand-in  # `wandb.config` has the parameters, and `wandb.log` needs no account"


def _for_objective(program: Program, folder: Path) -> str:
    keywords = (node for node in program.nodes if isinstance(node, ast.keyword) and node.arg == "direction")
    goal = "maximize" if any("maximize" in ast.unparse(each.value).lower() for each in keywords) else "minimize"
    objective = f"{Path(os.path.relpath(program.script, folder)).as_posix()}:{program.function}"
    lines = [
        "# An Optuna objective runs as it is, and its `suggest` calls define the search space.",
        "# Importing its file must not start a study, so keep that under `if __name__ == '__main__':`.",
        as_yaml({"objective": objective}).strip(),
        f"metric: {{goal: {goal}}}",
        "budget: {trials: 30}  # or {time: 8h}",
    ]
    return "\n".join(lines) + "\n"


def _how_to_resume(program: Program, options: list[Option]) -> Iterator[str]:
    """The frameworks need no key. A wrong guess is harmless, since a script that does not resume is noticed."""
    flag = next((each for each in options if _RESUME.fullmatch(each.name.lower()) and not each.is_positional), None)
    if flag is None or type(flag.default) is int or "Trainer" in program.names:
        return
    saves = [it for it in program.nodes if isinstance(it, ast.Call) and ast.unparse(it.func) == "torch.save"]
    paths = [os.path.normpath(_path_of(each.args[1], program, options)) for each in saves if each.args[1:]]
    usable = [path for path in paths if not re.search(r"^[/~]|^\.\.|(^|/)\*$|final", path)]
    path = min(usable, key=lambda it: ("best" in it, not re.search("last|latest|ckpt|checkpoint", it)), default=None)
    words = f"{flag.spelling} {{checkpoint}}" if flag.takes == "one" and not flag.is_boolean else flag.spelling
    words = f"{flag.spelling}=True" if flag.takes == "one" and flag.is_boolean else words
    yield "# This lets its trials pause, and survive the loss of a worker." + " Fill in the path." * (not path)
    yield "# " * (not path) + f"resume: {_flow({'checkpoint': path or 'checkpoint.pt', 'args': words})}"


def _path_of(node: ast.expr, program: Program, options: list[Option], depth: int = 0) -> str:
    """Returns the path that the expression gives, with a wildcard for each part that is known only at run time."""

    def inner(part: ast.expr) -> str:
        return _path_of(part, program, options, depth + 1) if depth < MAX_PATH_DEPTH else "*"

    match node:
        case ast.Constant(value=str(text)):
            return _FIELDS.sub("*", text)
        case ast.JoinedStr(values=parts):
            return re.sub(r"\*+", "*", "".join(map(inner, parts)))
        case ast.FormattedValue(value=part) | ast.BinOp(left=part, op=ast.Mod()):
            return inner(part)
        case ast.BinOp(left=left, op=ast.Add() | ast.Div() as operator, right=right):
            return inner(left) + "/" * isinstance(operator, ast.Div) + inner(right)
        case ast.Call(func=ast.Attribute(value=template, attr="format")):
            return inner(template)
        case ast.Call(func=function, args=parts) if re.search(r"(path\.join|Path|^str)$", ast.unparse(function)):
            return "/".join(map(inner, parts))
        case ast.Attribute(attr=name):
            return next((it.default for it in options if it.name == name and isinstance(it.default, str)), "") or "*"
        case ast.Name(id=name):
            found = {inner(each) for each in program.values_of(name)}
            return found.pop() if len(found) == 1 else "*"
    return "*"


def _code_and_cwd(program: Program, folder: Path) -> dict[str, str]:
    """Returns the keys `code` and `cwd`, for a script whose paths are relative to its own folder."""
    own, folder = program.script.resolve().parent, folder.resolve()
    calls = [node for node in program.nodes if isinstance(node, ast.Call)]
    added = [literal(it.args[-1]) for it in calls if it.args and ast.unparse(it.func).startswith("sys.path.")]
    above = [(own / path).resolve() for path in added if isinstance(path, str) and path.startswith("..")]
    texts = {node.value for node in program.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    paths = [text for text in texts if re.fullmatch(r"[\w./-]{1,200}", text) and text.strip("./") and text[0] != "/"]
    if not (above or any((own / path).exists() and not (folder / path).exists() for path in paths)):
        return {}
    code = Path(os.path.commonpath([own, *above, *([folder] if own.is_relative_to(folder) else [])]))
    folders = {"code": os.path.relpath(code, folder), "cwd": os.path.relpath(own, code)}
    return {key: Path(path).as_posix() for key, path in folders.items() if path != "."}


def _seems_endless(program: Program, options: list[Option]) -> bool:
    loops = [node for node in program.nodes if isinstance(node, ast.While) and literal(node.test) in (True, 1)]
    loops = [
        loop for loop in loops if any(getattr(node, "attr", "") in ("backward", "step") for node in ast.walk(loop))
    ]
    lengths = [option.default for option in options if _LENGTH.fullmatch(option.name.lower())]
    has_no_length = bool(lengths) and all(each is None or (is_number(each) and each <= 0) for each in lengths)
    return any(
        has_no_length or not any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop)) for loop in loops
    )


def _parameter_lines(options: list[Option]) -> Iterator[str]:
    known = {option.name: option for option in options if not option.is_positional}
    swept = {name: space for name, option in known.items() if (space := _space_for(option))}
    numbers = [name for name, option in known.items() if is_number(option.default) and "seed" not in name]
    if numbers and not swept:
        yield "  # No flag has a usual name, so list the values to try."
        swept = {numbers[0]: [known[numbers[0]].default]}
    if not swept:
        yield "  # These are guesses; put the script's own names here."
        yield from (f"  {name}: {_flow(space)}" for name, space in _DEFAULT_SPACE.items())
    for name, space in swept.items():
        default = "" if known[name].default in (None, UNKNOWN) else f"  # by default {_flow(known[name].default)}"
        yield f"  {_flow(name)}: {_flow(space)}{default}"
    for name, option in known.items():
        if name not in swept and not option.is_required:
            value = option.choices or option.default
            value = {"value": value} if isinstance(value, list | tuple) and value is option.default else value
            yield f"  # {_flow(name)}: {'...' if value is UNKNOWN else _flow(value)}"


def _space_for(option: Option) -> Any:
    """Returns a search space if the option is a commonly swept hyperparameter. The ranges are rules of thumb."""
    name, default = option.name.lower().rpartition(".")[2], option.default
    usual = default if is_number(default) and 0 < default < 1e9 else None
    if option.default == 0 and "batch" in name:  # the script works it out
        return None
    if option.takes != "one" or option.is_positional or re.search("test|val|eval|min|final|end", name):
        return None
    if re.fullmatch(r"(base_|max_|init_|actor_|critic_)?(lr|learning_rate)(_actor|_critic|_g|_d)?", name):
        return {"min": float(f"{(usual or 1e-3) / 30:.1g}"), "max": float(f"{(usual or 1e-3) * 30:.1g}"), "log": True}
    if re.fullmatch(r"(per_device_)?(train_)?batch_?size|bs|batch", name):
        return sorted({max(int((usual or 32) * factor), 1) for factor in (0.5, 1, 2)})
    if name in ("weight_decay", "wd") and (usual or 0) < 10:
        return {"min": (usual or 1e-3) / 100, "max": min((usual or 1e-3) * 10, 1.0), "log": True}
    if name == "dropout":
        return {"min": 0.0, "max": 0.5}
    if name in ("optimizer", "optim", "opt") and len(option.choices) <= MAX_OPTIMIZERS:
        return list(dict.fromkeys(map(str, option.choices)))
    return None


def _likely_metric(program: Program) -> str:
    """Guesses the best metric to rank by, among those that the script's strings would print or log."""
    names = ["val_loss"] if "transformers" in program.packages and any("Trainer" in it for it in program.names) else []
    for call in (node for node in program.nodes if isinstance(node, ast.Call)):
        if getattr(call.func, "attr", "") in ("log", "log_dict", "add_scalar", "report"):
            keys = [key for each in call.args[:1] for key in getattr(each, "keys", [each]) if key]
            names[:0] = [_text_of(key, "val") for key in keys if isinstance(key, ast.Constant | ast.JoinedStr)]
            names[:0] = [keyword.arg for keyword in call.keywords if keyword.arg]
        if re.search(r"print|info|write|log|set_description", ast.unparse(call.func)[-20:]):
            parts = [_text_of(argument, "0.5") for argument in call.args]
            is_template = parts and re.search(r"%[-+0-9.]*[dfegs]", parts[0])  # a logger fills it in with the rest
            reader, text = PrintedMetrics(Metric()), parts[0] if is_template else " ".join(parts)
            readings = [*reader.read(_FIELDS.sub("0.5", text) + "\n"), *reader.finish()]
            names += [name for reading in readings for name in reading.metrics]

    def rank(name: str) -> tuple[bool, int, bool, bool]:
        words = {*gist(name)}
        held_out = 2 if words & {"val", "eval", "dev"} else int("test" in words)
        is_plain = not words & {"best", "final", "mean", "last"}
        return is_plain, held_out, bool(words & {"reward", "return"}), "loss" in words

    usable = (name for name in names if re.fullmatch(r"[\w./@ -]{1,200}", name))
    measures = [name for name in usable if looks_like_loss(name) or any(map(_HIGHER_IS_BETTER.fullmatch, gist(name)))]
    return max(measures, key=rank, default="")


def _text_of(node: ast.expr, filling: str) -> str:
    """Returns what the expression would print, with `filling` for each value that is known only at run time."""
    match node:
        case ast.Constant(value=value):
            return str(value)
        case ast.JoinedStr(values=parts):
            return "".join(_text_of(part, filling) for part in parts)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _text_of(left, filling) + _text_of(right, filling)
        case ast.BinOp(left=template, op=ast.Mod()) | ast.Call(func=ast.Attribute(value=template, attr="format")):
            return _text_of(template, filling)
    return filling


def _flow(value: Any) -> str:
    try:
        text = as_yaml([list(value) if isinstance(value, tuple) else value], inline=True)
    except Exception:  # a literal that YAML has no form for
        return "..."
    return printable(text.strip()[1:-1])
