"""Time per update of `sweepd.fit` and its peers, as a ratio to a bare PyTorch loop that does the same work.

    python benchmarks/training_loop.py [--rounds N] [--only sweepd] [--task mlp]

Every loop shuffles the same tensors and runs AdamW. A round runs each loop once, in a random order, so that
a slow spell of the machine hits all alike; a ratio is the median over the rounds. The clock runs from the call to its
return, so each loop's start-up counts.
"""

import argparse
import logging
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sweepd

LR = 1e-3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]
    x: torch.Tensor
    y: torch.Tensor
    batch_size: int
    accumulation: int
    clip: float | None


class Transformer(nn.Module):
    def __init__(self, vocabulary=256, width=128, length=64):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.places = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.layers(self.tokens(tokens) + self.places)).flatten(0, 1)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def make_task(name, accumulation, clip):
    if name == "mlp":
        x = torch.randn(400 * 32 * accumulation, 32)
        return Task(mlp, x, x[:, :10].argmax(1), 32, accumulation, clip)
    tokens = torch.randint(256, (30 * 8, 64))
    return Task(Transformer, tokens, (tokens + 1) % 256, 8, accumulation, clip)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1].flatten())


def bare(model, task, **optimizer_options):
    """As lean as a loop can be written: it indexes the tensors, with no DataLoader, and logs nothing."""
    parameters = list(model.to(DEVICE).parameters())
    optimizer = torch.optim.AdamW(parameters, LR, weight_decay=0.0, **optimizer_options)
    for window in torch.randperm(len(task.x)).split(task.batch_size * task.accumulation):
        for rows in window.split(task.batch_size) if task.accumulation > 1 else [window]:
            value = loss(model, (task.x[rows].to(DEVICE), task.y[rows].to(DEVICE)))
            (value / task.accumulation if task.accumulation > 1 else value).backward()
        if task.clip:
            nn.utils.clip_grad_norm_(parameters, task.clip)
        optimizer.step()
        optimizer.zero_grad()


def with_sweepd(model, task, optimizer="adamw"):
    sizes = {"batch_size": task.batch_size, "accumulation_steps": task.accumulation}
    sweepd.fit(model, (task.x, task.y), loss, lr=LR, clip_norm=task.clip, optimizer=optimizer, **sizes)


def unfused_adamw(parameters, lr=LR):
    return torch.optim.AdamW(parameters, lr, weight_decay=0.0)


class Rows(TensorDataset):
    """Gathers a batch at once, so that the peers' loaders do no more work than the bare loop."""

    def __getitems__(self, rows):
        return self[torch.tensor(rows)]


def loader(task):
    return DataLoader(Rows(task.x, task.y), task.batch_size, shuffle=True, collate_fn=tuple)


def with_accelerate(model, task):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=task.accumulation)
    model, optimizer, batches = accelerator.prepare(model, unfused_adamw(model.parameters()), loader(task))
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss(model, batch))
            if accelerator.sync_gradients and task.clip:
                accelerator.clip_grad_norm_(model.parameters(), task.clip)
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(model, task):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return loss(self.model, batch)

        def configure_optimizers(self):
            return unfused_adamw(self.parameters())

    logging.disable(logging.INFO)
    module = Module()
    module.model = model
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {
        "max_epochs": 1,
        "devices": 1,
        "accumulate_grad_batches": task.accumulation,
        "gradient_clip_val": task.clip,
    }
    lightning.Trainer(**options, **off).fit(module, loader(task))


def with_trainer(model, task):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, (inputs["x"], inputs["y"]))

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            per_device_train_batch_size=task.batch_size,
            gradient_accumulation_steps=task.accumulation,
            num_train_epochs=1,
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_grad_norm=task.clip or 0,
            optim="adamw_torch",
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        trainer = OwnLoss(model, settings, lambda pair: {"x": pair[0], "y": pair[1]}, Rows(task.x, task.y))
        trainer.remove_callback(PrinterCallback)
        trainer.train()


TASKS = {
    "MLP": ("mlp", 1, None),
    "MLP, accumulation 4": ("mlp", 4, None),
    "MLP, clipped": ("mlp", 1, 1.0),
    "Transformer": ("transformer", 1, None),
}
LOOPS = {
    "bare": bare,
    "bare, fused": partial(bare, fused=True),
    "sweepd": with_sweepd,
    "sweepd, unfused": partial(with_sweepd, optimizer=unfused_adamw),
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "Trainer": with_trainer,
}
ROWS = {
    "`fit`": ("sweepd", "bare"),
    "`fit`, fused AdamW on both sides": ("sweepd", "bare, fused"),
    "`fit`, default AdamW on both sides": ("sweepd, unfused", "bare"),
    **{peer: (peer, "bare") for peer in ("Accelerate", "Lightning", "Trainer")},
}


def timed(loop, task):
    torch.manual_seed(0)
    model = task.build()
    sample = task.x[:64].to(DEVICE), task.y[:64].to(DEVICE)
    before = loss(model.to(DEVICE), sample).item()
    started = time.perf_counter()
    loop(model, task)
    after = loss(model.to(DEVICE), sample).item()  # which also waits for a GPU
    seconds = time.perf_counter() - started
    if not after < before:
        raise SystemExit(f"{loop} did not train: its loss went from {before} to {after}.")
    return seconds


def measure(task, loops, rounds):
    times = {name: [] for name in loops}
    for _ in range(rounds + 1):
        for name in random.sample(loops, len(loops)):
            times[name].append(timed(LOOPS[name], task))
    return {name: seconds[1:] for name, seconds in times.items()}  # the first round imports and warms up


def ratio(times, name, base):
    low, middle, high = statistics.quantiles([a / b for a, b in zip(times[name], times[base], strict=True)], n=4)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", choices=["sweepd"], help="leave out the peers")
    parser.add_argument("--task", choices=["mlp", "transformer"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    random.seed(0)
    torch.set_num_threads(1)
    loops = [name for name in LOOPS if not options.only or name.startswith(("bare", "sweepd"))]
    tasks = {
        label: make_task(name, accumulation, clip)
        for label, (name, accumulation, clip) in TASKS.items()
        if options.task in (None, name)
    }
    results = [measure(task, loops, options.rounds) for task in tasks.values()]

    print(f"On {DEVICE}, torch {torch.__version__}; medians of {options.rounds} rounds, with their quartiles.\n")
    print(f"| | {' | '.join(tasks)} |\n|---{'|---' * len(tasks)}|")
    updates = [len(task.x) / task.batch_size / task.accumulation for task in tasks.values()]
    bare_times = (statistics.median(times["bare"]) / count for times, count in zip(results, updates, strict=True))
    print(f"| Bare loop, ms per update | {' | '.join(f'{seconds * 1e3:.2f}' for seconds in bare_times)} |")
    for label, (name, base) in ROWS.items():
        if name in loops:
            print(f"| {label} | {' | '.join(ratio(times, name, base) for times in results)} |")


if __name__ == "__main__":
    main()
