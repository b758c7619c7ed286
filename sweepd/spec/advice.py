"""Warnings about sweeps that are valid, but probably not what was meant."""

import re
from collections.abc import Iterator
from itertools import islice

from sweepd.spec.expression import parse
from sweepd.spec.mistakes import Mistake
from sweepd.spec.model import SweepSpec
from sweepd.spec.parameters import Choice, Constant, Parameter, Range
from sweepd.text import brief, counted, did_you_mean

_HIGHER_IS_BETTER = re.compile(r"(^|[_/ -])(acc|accuracy|f1|auc|auroc|bleu|iou|dice|reward|psnr)\d*($|[_/ -])", re.I)
_LOOKS_NUMERIC = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.I)
_LOOKS_LIKE_A_SPACE = re.compile(r"[\w.]*\([-\d.].*,.*\)|[-\d.e]+(, +[-\d.e]+)+")  # uniform(0, 1) or 16, 32


def doubts(spec: SweepSpec) -> Iterator[Mistake]:
    if "goal" not in spec.metric.model_fields_set and _HIGHER_IS_BETTER.search(spec.metric.name):
        fix = f"{{name: {spec.metric.name}, goal: maximize}}"
        yield Mistake(("metric",), f"`{spec.metric.name}` will be minimised; if higher is better, write `{fix}`.")
    for name, parameter in spec.parameters.items():
        yield from (Mistake(("parameters", name), doubt) for doubt in _parameter_doubts(name, parameter))
        if parameter.when and not any(name in params for params in islice(spec.space.survey(0), 2_000)):
            yield Mistake(
                ("parameters", name, "when"), "this seems never to hold, so no trial would get the parameter."
            )
    texts = {
        it for axis in spec.space.axes.values() if isinstance(axis, Choice) for it in axis.values if isinstance(it, str)
    }
    for index, constraint in enumerate(spec.constraints):
        for text in sorted(parse(constraint).texts - texts):
            yield Mistake(("constraints", index), f"no parameter takes the value '{text}'{did_you_mean(text, texts)}")
    if spec.warm_start and spec.search in ("grid", "random", "sobol"):
        yield Mistake(("warm_start",), f"`search: {spec.search}` does not learn; use `auto`.")
    size = spec.grid_size
    if size and spec.max_trials and size < spec.max_trials:
        yield Mistake(
            ("search",),
            f"{spec.max_trials} trials will repeat some of the {counted(size, 'setting')} there are; "
            "`search: grid` runs each once.",
        )
    if size and spec.max_trials and size > spec.max_trials and spec.search == "grid":
        yield Mistake(("budget",), f"only the first {spec.max_trials} of the grid's {size:,} cells will run.")


def _parameter_doubts(name: str, parameter: Parameter) -> Iterator[str]:
    match parameter:
        case Range(type="float") if name in ("batch_size", "accumulation_steps", "epochs"):
            yield "this range gives fractions; add `type: int`."
        case Constant(value=str(text)) if _LOOKS_LIKE_A_SPACE.fullmatch(text):
            yield f'"{text}" is one piece of text; to sweep it, write `[a, b]` or `{{min: a, max: b}}`.'
        case Range(step=step, size=size) if step and size and parameter.at(size - 1) != parameter.max:
            yield f"the step does not divide the range, so the highest value is {brief(parameter.at(size - 1))}."
        case Range(log=False, step=None) if parameter.min > 0 and parameter.max / parameter.min >= 1000:
            yield "nine trials in ten will fall in the range's top decade; add `log: true` to cover them all."
        case Choice() | Constant():
            for value in parameter.values if isinstance(parameter, Choice) else [parameter.value]:
                if isinstance(value, str) and _LOOKS_NUMERIC.fullmatch(value):
                    yield f'"{value}" is text; for a number, write it with a decimal point and no quotes.'
                    return
