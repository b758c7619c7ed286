"""What the words of a printed name mean, and whether they mean the sweep's metric."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple


def vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())


HELD_OUT = vocabulary("val eval dev test")
SPLITS = HELD_OUT | {"train"}
MEASURES = vocabulary("""
    loss acc ppl error score auc auroc auprc bleu rouge mse mae rmse mape precision recall dice iou miou map ap reward
    return bpc bpb bpd psnr ssim fid wer cer nll elbo logloss mlogloss ndcg mrr mcc kappa f1 r2
""")

# Words beside a name that say which of its values is meant.
BEST = vocabulary("best lowest highest min max peak")
MEAN = vocabulary("mean")
OVER_RUNS = vocabulary("cv oof cross folds seeds runs")
FINAL = OVER_RUNS | {"final", "overall"}
INITIAL = vocabulary("initial untrained sanity before")
RESTORED = vocabulary("restored loaded")
OTHER = vocabulary("""
    prev old std variance median delta diff change gap improvement target threshold goal baseline expected chance
    weight scale coef factor patience counter count time tolerance every interval freq size window history smoothing
""")
QUALIFIERS = BEST | MEAN | FINAL | INITIAL | RESTORED | OTHER | {"batch", "new"}
_FILLERS = vocabulary(
    "epoch episode ep set data dataset split subset fold metric metrics value current last total result"
)

VARIANTS = vocabulary("0 1 macro micro weighted")  # as in `validation_0-rmse`, `acc@1` and `macro-f1`

_SPELLINGS = {
    "val": "valid validation validating validate vali vld va",
    "train": "training trn tr learn",
    "test": "testing tst",
    "eval": "evaluation evaluating evaluate",
    "acc": "accuracy accuracies accu",
    "loss": "losses",
    "ppl": "perplexity",
    "error": "err",
    "precision": "prec",
    "reward": "rewards rew",
    "return": "returns",
    "result": "results",
    "mean": "avg average averaged ave",
    "delta": "δ",
    "diff": "difference",
    "min": "minimum",
    "max": "maximum",
    "prev": "previous previously",
    "std": "stdev stddev sd deviation",
    "initial": "init initially",
    "restored": "restoring restore",
    "loaded": "loading reloaded reloading",
    "batch": "minibatch",
    "current": "curr cur latest",
}
_USUAL = {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_TERM = re.compile(r"(?<![^\W\d_])(?:f1|r2)(?!\d)|[^\W\d_]+|\d+")
_GLUED = re.compile(r"(best|mean|avg|average|validation|valid|val|training|train|test|eval|dev)(.+)")


def numbers_in(record: Mapping[str, object], above: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and len(above) < 100:
            yield from numbers_in(value, f"{above}{key}.")
        elif isinstance(value, int | float | str) and not isinstance(value, bool) and 0 < len(above + key) <= 200:
            with contextlib.suppress(ValueError, OverflowError):
                yield above + key, float(value)


@functools.lru_cache(maxsize=4_096)
def terms(text: str) -> tuple[str, ...]:
    """Its words in their usual spellings, so that `ValAccuracy` and `valid_acc` are both `val` and `acc`."""
    words = _TERM.findall(re.sub(r"'s\b|\(b\)", "", text.lower()))
    return tuple(term for word in words for term in _unglued(word))


def _unglued(word: str) -> tuple[str, ...]:
    if word not in _USUAL and len(word) < 30 and (glued := _GLUED.fullmatch(word)):
        rest = _unglued(glued[2])
        if rest[-1] in MEASURES:
            return (_USUAL.get(glued[1], glued[1]), *rest)
    return (_USUAL.get(word, word),)


class Meaning(NamedTuple):
    """`best val top-1 acc` has the core `acc 1`, the split `val` and the qualifier `best`."""

    core: frozenset[str]
    split: str
    qualifiers: frozenset[str]

    @property
    def is_measure(self) -> bool:
        return bool(self.core & MEASURES) and not self.qualifiers & OTHER


@functools.lru_cache(maxsize=4_096)
def meaning(name: str) -> Meaning:
    words = terms(name)
    splits = [word for word in words if word in SPLITS]
    core = {*words} - SPLITS - QUALIFIERS - _FILLERS
    if "top" in core and any(map(str.isdigit, core)):  # `top-1`, `acc@1` and `top1_acc` are one thing
        core = core - {"top"} | (set() if core & MEASURES else {"acc"})
    if len(core) > 1:
        core -= {"score"}
    return Meaning(frozenset(core), splits[-1] if splits else "", QUALIFIERS.intersection(words))


class Label(NamedTuple):
    """What a number is called, by its own words and by those around it."""

    name: str  # under which it is recorded
    meaning: Meaning
    loose: frozenset[str] = frozenset()  # of its core, the words that may be no part of the name
    split_from: str = "name"  # or "line", or "heading"


class Fit(NamedTuple):
    """How a label means the metric. The least is the closest."""

    is_distant: bool  # it has more to its name, and stands for the metric only if nothing closer is printed
    is_inferred: bool  # a heading gave its split, or it is `eval` where `val` is wanted
    preference: int  # among splits, where the metric names none
    extras: tuple[str, ...]
    split: str
    is_bare: bool = False  # it is called by its split alone, as in `train 0.5, val 0.6`


class Wanted:
    """The sweep's metric, as something to look for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.terms = frozenset(terms(name))
        self.core, self.split, self.qualifiers = meaning(name)
        self._tail = meaning(name.rpartition("/")[2]).core or self.core  # `rollout/ep_rew_mean` is printed in parts
        self.nouns = frozenset(word for word in self._tail if not word.isdigit()) or self.terms
        self.is_training_loss = self.core == {"loss"} and self.split not in HELD_OUT

    def is_named_by(self, word: str) -> bool:
        return not self.nouns.isdisjoint({*terms(word), *meaning(word).core})

    def is_mentioned_in(self, text: str, split: str = "") -> bool:
        """By all of its words, wherever they stand. `split` is the one that a heading has given."""
        words = {*terms(text), *meaning(text).core, split}
        return bool(self.nouns) and words >= {*self.nouns, self.split or split}

    def fit(self, label: Label) -> Fit | None:
        core, split, qualifiers = label.meaning
        if not self.core:  # such as `time` or `test`
            return Fit(False, False, 0, (), split) if {*terms(label.name)} == self.terms else None
        extras = core - self.core
        is_near = split == "eval" and self.split == "val" and label.split_from != "name"
        is_unsaid = not split and self.split == "train"
        if (
            not self._tail <= core
            or not extras <= label.loose | VARIANTS
            or not self.qualifiers - MEAN - FINAL <= qualifiers
            or (qualifiers - self.qualifiers) & OTHER
            or (self.split not in ("", split) and not is_near and not is_unsaid)
        ):
            return None
        is_distant = bool(extras or self.qualifiers - qualifiers) or is_unsaid or not self.core <= core
        if self.split:
            return Fit(is_distant, is_near or label.split_from == "heading", 0, tuple(sorted(extras)), split)
        is_loss = self.terms == {"loss"}
        is_distant |= bool(split) and (label.split_from == "name" or (split == "train") != is_loss)
        order = ("", "train", "val", "eval", "dev", "test") if is_loss else ("", "val", "eval", "dev", "test", "train")
        own = "" if split == "train" and not is_distant else split
        return Fit(is_distant, label.split_from != "name" and bool(own), order.index(own), tuple(sorted(extras)), own)
