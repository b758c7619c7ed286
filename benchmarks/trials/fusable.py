"""Four trainings for the benchmark of `fuse`. As a script, it runs one of the two peers."""

import json
import math
import os
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

BATCH_SIZE, TRAINING_SAMPLES, VALIDATION_SAMPLES = 32, 2_048, 256


def mlp(width=32):
    model = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    return model, *clusters(32)


def wide():
    return mlp(1_024)


def cnn():
    blocks = [(nn.Conv2d(size, 8, 3, stride, 1), nn.BatchNorm2d(8), nn.ReLU()) for size, stride in [(1, 1), (8, 2)]]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(128, 10)), *clusters(1, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    x = torch.randint(10, (TRAINING_SAMPLES + VALIDATION_SAMPLES, 8))
    return nn.Sequential(nn.Embedding(10, 16), layer, nn.Flatten(), nn.Linear(128, 10)), x, x.median(dim=1).values


def clusters(*shape):
    y = torch.randint(10, (TRAINING_SAMPLES + VALIDATION_SAMPLES,))
    return 0.4 * torch.randn(10, *shape)[y] + torch.randn(len(y), *shape), y


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def arguments(name, epochs):
    torch.manual_seed(0)
    model, x, y = globals()[name]()
    data, val_data = zip(*(each.split([TRAINING_SAMPLES, VALIDATION_SAMPLES]) for each in (x, y)), strict=True)
    options = {"epochs": epochs, "batch_size": BATCH_SIZE, "clip_norm": 1.0}
    return {"model": model, "data": data, "loss": loss, "val_data": val_data, "schedule": "cosine", **options}


def train(trial):
    trial.fit(**arguments(os.environ["MODEL"], int(os.environ["EPOCHS"])))


def plain_loop(model, data, val_data, epochs, lr, weight_decay, **_):
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * TRAINING_SAMPLES // BATCH_SIZE)
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(TRAINING_SAMPLES).split(BATCH_SIZE):
            loss(model, [each[rows] for each in data]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad(), schedule.step()
        with torch.no_grad():
            value = loss(model.eval(), val_data).item()
    return value


def with_optuna(name, epochs, grid):
    """Its fastest way: a study in memory, in the process of a plain loop that stores nothing."""
    import optuna

    def objective(trial):
        params = {key: trial.suggest_categorical(key, values) for key, values in grid.items()}
        return plain_loop(**arguments(name, epochs), **params)

    optuna.create_study(sampler=optuna.samplers.GridSampler(grid)).optimize(objective)


class Products(TorchDispatchMode):
    """Lists the count, rows, inner size and columns of each matrix product. A convolution counts as three."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        result, name = operator(*arguments, **options or {}), operator.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm"):
            left, right = arguments[-2:]
            self.shapes.append((math.prod(left.shape[:-2]), *left.shape[-2:], right.shape[-1]))
        elif name == "convolution":
            rows, (columns, inner) = result[:, 0].numel(), arguments[1].flatten(1).shape
            self.shapes += [(1, columns, inner, rows), (1, columns, rows, inner)]
            self.shapes += [(1, inner, columns, rows)] * arguments[0].requires_grad
        return result


def with_products_alone(name, epochs, grid):
    """Prints how long the training steps' matrix products take for the whole grid, batched, with nothing else."""
    given, trials = arguments(name, epochs), math.prod(map(len, grid.values()))
    with sdpa_kernel(SDPBackend.MATH), Products() as found:
        loss(given["model"], [each[:BATCH_SIZE] for each in given["data"]]).backward()
    sizes = ([(trials * count, *it) for it in [(m, k), (k, n), (m, n)]] for count, m, k, n in found.shapes)
    products, seconds = [[*map(torch.randn, each)] for each in sizes], []
    for _ in range(30):
        started = time.perf_counter()
        for left, right, result in products:
            torch.bmm(left, right, out=result)
        seconds.append(time.perf_counter() - started)
    print(sorted(seconds)[15] * epochs * TRAINING_SAMPLES / BATCH_SIZE)


if __name__ == "__main__":
    peer = {"optuna": with_optuna, "products": with_products_alone}[sys.argv[1]]
    peer(sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4]))
