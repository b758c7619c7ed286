"""The training functions of the proof. They use sweepd as a user's code would, and report what they measure."""

import contextlib
import copy
import gc
import math
import os
import resource
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sweepd.memory import MIB, memory_info, read_card
from sweepd.training.metrics import MAX_UNREAD_STEPS
from sweepd.trial import Trial
from sweepd_workers.machine.devices import nvml

Batch = tuple[Tensor, ...]

WAITING = "called a synchronizing CUDA operation"  # torch's warning


def fit_like_a_plain_loop(trial: Trial) -> float:
    """Trains on the device with accumulation and clipping, and again on the CPU without sweepd."""
    model, data = _regressor(16), _regression(48)
    plain = copy.deepcopy(model)
    options = {"batch_size": 4, "accumulation_steps": 4, "clip_norm": 0.1, "lr": 0.01, "shuffle": False}
    trial.fit(model, data, _weighted_error, val_data=data, epochs=2, **options)

    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01, weight_decay=0)
    for batch in [*zip(*(column.split(16) for column in data), strict=True)] * 2:
        optimizer.zero_grad()
        _weighted_error(plain, batch)[0].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
    trial.report(
        weight_error=_relative_error(model.parameters(), plain.parameters()),
        is_on_gpu=float(next(model.parameters()).is_cuda),
        visible_gpus=torch.cuda.device_count(),
    )
    return 0


def start_up(trial: Trial) -> float:
    was_started, before = torch.cuda.is_initialized(), _gpu_memory(trial.params["uuid"])
    began = time.perf_counter()
    matrix = torch.ones(8, 8, device=trial.device)
    matrix.sum().item()
    has_context = time.perf_counter()
    (matrix @ matrix).sum().item()
    trial.report(
        context_seconds=has_context - began,
        first_matmul_seconds=time.perf_counter() - has_context,
        was_started=float(was_started),
        is_forked=float(getattr(sys.modules["__main__"].__spec__, "name", "").endswith("fork_server")),
        reads_its_card=float(read_card(trial.device) is not None),
    )
    if before is not None and (after := _gpu_memory(trial.params["uuid"])) is not None:
        # Where NVML does not list this process, as in a container, the whole card's growth has to stand for it.
        held = after[1] or after[0] - before[0]
        trial.report(context_mib=(held - torch.cuda.memory_reserved()) / MIB)
    return 0


def run_out_of_memory(trial: Trial) -> float:
    """Makes one step of plain SGD at a learning rate of 1, so that the weights change by the gradient."""
    if trial.params["case"] == "hopeless":
        with _memory_limit(trial.device, 2**30) if trial.device.type == "cpu" else contextlib.nullcontext():
            torch.empty(2**44, dtype=torch.uint8, device=trial.device)
        return 0

    data, model = _regression(1_000), _regressor(2**14).to(trial.device)  # each activation takes 125 MiB
    before = [each.detach().clone() for each in model.parameters()]
    on_device = tuple(column.to(trial.device) for column in data)
    expected = torch.autograd.grad(_weighted_error(model, on_device)[0], list(model.parameters()))
    sizes = []

    def loss(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        sizes.append(len(batch[0]))
        return _weighted_error(model, batch)

    with _memory_limit(trial.device, 100 * MIB):
        trial.fit(model, data, loss, batch_size=1_000, optimizer=torch.optim.SGD, lr=1)
    steps = [old - new for old, new in zip(before, model.parameters(), strict=True)]
    trial.report(gradient_error=_relative_error(steps, expected), batch_size=sizes[0], micro_batch_size=sizes[-1])
    return 0


def index_out_of_range(trial: Trial) -> float:
    """The embedding's kernel fails, and whatever runs next meets the error."""
    case = trial.params["case"]
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 3)).to(trial.device)
    tokens, labels = torch.arange(32) % 10, torch.arange(32) % 3
    if case.startswith("bad"):
        tokens[5] = 10
    if case == "bad index in its own loop":
        return float(model(tokens.to(trial.device)).sum().item())
    trial.fit(model, (tokens, labels), _cross_entropy)
    return 0


def train_in_precision(trial: Trial) -> float:
    precision, types = trial.params["precision"], set()
    if precision == "bf16" and trial.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        trial.report(is_unsupported=1)
        return 0

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        logits = model(batch[0])
        types.add(logits.dtype)
        return 256 * F.cross_entropy(logits, batch[1])  # large enough to overflow fp16's first loss scale

    data, model = _classification(1_024), _classifier()
    history = trial.fit(model, data, loss, precision=precision, lr=0.01, epochs=4)
    wanted = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    trial.report(
        accuracy=(model.eval()(data[0].to(trial.device)).argmax(1).cpu() == data[1]).float().mean(),
        has_its_type=float(types == {wanted}),
        overflows=history.get("overflowed_updates", [(0, 0)])[-1][1],
    )
    return 0


def resume(trial: Trial) -> float:
    """Returns a sum over its state. Dropout makes that depend on the device's random generator too."""
    model, data = _regressor(16, nn.Dropout()).to(trial.device), _regression(64)
    marker = Path(trial.params["folder"], f"interrupted-{trial.params['loop']}")

    def interrupt_once() -> None:
        """SIGTERM saves and requeues it, as a pause does, but at a step that does not depend on other trials."""
        if trial.params["is_interrupted"] and not marker.exists():
            marker.touch()
            signal.raise_signal(signal.SIGTERM)

    if trial.params["loop"] == "fit":
        calls = iter(range(sys.maxsize))

        def loss(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
            if next(calls) == 3:
                interrupt_once()
            return _weighted_error(model, batch)

        trial.fit(model, data, loss, batch_size=8, lr=0.01)
        return _checksum(model.parameters())

    optimizer, batch = torch.optim.AdamW(model.parameters(), lr=0.01), tuple(each.to(trial.device) for each in data)
    state: dict[str, Any] = {"ema": None, "errors": [], "on_cpu": None}  # nothing live shows where these belong
    for step in trial.steps(8, keep=[model, optimizer, state]):
        optimizer.zero_grad()
        error = _weighted_error(model, batch)[0]
        error.backward()
        optimizer.step()
        weight = next(model.parameters()).detach()
        state["ema"] = weight.clone() if state["ema"] is None else state["ema"].lerp(weight, 0.1)
        state["errors"].append(error.detach())
        state["on_cpu"] = weight.cpu() + (0 if state["on_cpu"] is None else state["on_cpu"])
        if step == 3:
            interrupt_once()
    return _checksum([*model.parameters(), state["ema"], torch.stack(state["errors"]), state["on_cpu"]])


def count_waits(trial: Trial) -> float:
    """Counts the micro-batches after which the host waited, once the first optimizer steps are over."""
    steps, settling, accumulation = 96, 24, 2
    waits_so_far: list[int] = []

    def loss(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        waits_so_far.append(len(waits()))
        errors = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (errors * batch[2]).sum() / batch[2].sum(), batch[2].sum()

    def waits() -> list[str]:
        return [f"{each.filename}:{each.lineno}" for each in caught if WAITING in str(each.message)]

    x, y = _classification(steps * accumulation * 8)
    model, data = _classifier(nn.BatchNorm1d(32)), (x, y, 1 + y.float())
    options = {"batch_size": 8, "accumulation_steps": accumulation, "clip_norm": 1}
    with warnings.catch_warnings(record=True, action="always") as caught, _warning_at_waits(trial.device):
        assert caught is not None
        torch.ones((), device=trial.device).item()
        sees_waits = bool(waits())
        trial.fit(model, data, loss, precision=trial.params["precision"], **options)
    marks = waits_so_far[settling * accumulation :]
    print("The host waited at:", *dict.fromkeys(waits()[marks[0] : marks[-1]]), sep="\n  ")
    trial.report(
        sees_waits=float(sees_waits),
        steps=steps - settling,
        waits=len(set(marks)) - 1,
        planned_waits=math.ceil((steps - settling) / MAX_UNREAD_STEPS),
    )
    return 0


def train_side_by_side(trial: Trial) -> float:
    """Waits for the other trial before and after training, so that both hold the device throughout."""

    def meet(stage: str) -> None:
        folder = Path(trial.params["folder"])
        (folder / f"{stage}-{trial.params['slot']}").touch()
        while len(list(folder.glob(f"{stage}-*"))) < 2:
            time.sleep(0.05)

    model = _regressor(16).to(trial.device)
    meet("started")
    trial.fit(model, _regression(256), _weighted_error, batch_size=8)
    meet("trained")
    return _checksum(model.parameters())


def train_small(trial: Trial) -> float:
    model, data = _regressor(16, nn.BatchNorm1d(16)), _regression(512)
    options = {"batch_size": 16, "accumulation_steps": 2, "clip_norm": 1.0, "optimizer": "adamw", "weight_decay": 0.1}
    trial.fit(model, data, _weighted_error, val_data=_regression(32), epochs=12, **options)
    return _checksum(model.state_dict().values())


def replay_a_graph(trial: Trial) -> float:
    """Times the forward and backward passes of a stack of models, as they are and as a CUDA graph."""
    models = [_regressor(16).to(trial.device) for _ in range(trial.params["size"])]
    weights, x = torch.func.stack_module_state(models)[0], _regression(32)[0].to(trial.device)

    def passes() -> Iterable[Tensor]:
        losses = torch.vmap(lambda own: torch.func.functional_call(models[0], own, x).square().mean())(weights)
        return torch.autograd.grad(losses.sum(), [*weights.values()])

    def milliseconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        for _ in range(100):
            work()
        x.sum().item()  # which waits for the GPU
        return 10 * (time.perf_counter() - began)

    if trial.device.type != "cuda":
        return milliseconds(passes)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # a capture must follow a warm-up on another stream than the default one
        milliseconds(passes)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = passes()
    times = {"graph_ms": milliseconds(graph.replay), "eager_ms": milliseconds(passes)}
    trial.report(times, gradient_error=_relative_error(captured, passes()))
    return 0


@contextlib.contextmanager
def _memory_limit(device: torch.device, room: int) -> Iterator[None]:
    """Makes the allocator really fail beyond `room` more bytes. Filling the GPU instead would starve a desktop."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
    else:
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, limits[1]))
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
        else:
            resource.setrlimit(resource.RLIMIT_DATA, limits)


@contextlib.contextmanager
def _warning_at_waits(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def _gpu_memory(uuid: str) -> tuple[int, int] | None:
    """Returns the bytes in use on the GPU, and how many of them NVML puts down to this process."""
    with nvml():
        card, own = pynvml.nvmlDeviceGetHandleByUUID(uuid), 0
        with contextlib.suppress(pynvml.NVMLError):
            holders = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            own = sum(each.usedGpuMemory or 0 for each in holders if each.pid == os.getpid())
        return memory_info(pynvml, card).used, own
    return None


def _regressor(width: int, *middle: nn.Module) -> nn.Module:
    """Builds a model in float64, so that two ways to train it differ only by a fault and not by rounding."""
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), *middle, nn.Linear(width, 1)).double()


def _regression(count: int) -> Batch:
    x = torch.randn(count, 4, dtype=torch.float64)
    return x, x.sum(1).sin(), torch.rand(count, dtype=torch.float64) + 0.1


def _weighted_error(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    x, y, weights = batch
    return ((model(x).squeeze(1) - y).square() * weights).sum() / weights.sum(), weights.sum()


def _classifier(*middle: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), *middle, nn.ReLU(), nn.Linear(32, 3))


def _classification(count: int) -> Batch:
    x = torch.randn(count, 8)
    return x, x[:, :3].argmax(1)


def _cross_entropy(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([each.detach().cpu().flatten() for each in tensors])


def _relative_error(found: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    truth = _joined(expected)
    return float((_joined(found) - truth).norm() / truth.norm())


def _checksum(tensors: Iterable[Tensor]) -> float:
    return float(_joined(tensors).abs().sum())
