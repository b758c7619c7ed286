"""What the hook costs a script, against the same script alone.

python benchmarks/hook.py [--rounds N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import environment, figure

from sweepd.scripts.hooking import Argument, Frames, hooked

PARSING = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--lr', type=float)\np.parse_args()\n"
# The import of torch takes seconds and varies by more than the hook costs, so the hook's part is timed inside.
ADAPTING = """
import sys, time
watcher = sys.meta_path.pop(0)
import torch
began = time.perf_counter()
watcher._listeners["torch"](torch)
print(time.perf_counter() - began)
"""
REPEATING = """
import time, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
def seconds(call):
    began = time.perf_counter()
    for _ in range(20_000):
        call()
    return (time.perf_counter() - began) / 20_000
print(seconds(optimizer.step), seconds(lambda: print("loss 0.5")))
"""


def run(script, *, has_hook):
    """The seconds that it took, and the words of its last line."""
    with tempfile.TemporaryDirectory() as scratch:
        pipe, their_end = os.pipe()
        env = environment(scratch) | {"PYTHONUNBUFFERED": "1"}
        began = time.perf_counter()
        if has_hook:
            env = hooked(env, Path(scratch, "hook"), pipe, arguments=[Argument("lr", 0.1, "--lr", ["--lr=0.1"])])
        with subprocess.Popen([sys.executable, "-c", script, "--lr=0.1"], env=env, stdout=their_end):
            os.close(their_end)
            with os.fdopen(pipe, "rb") as file:
                output = file.read()
        seconds = time.perf_counter() - began
    texts = (frame.content for frame in Frames().read(output) if isinstance(frame.content, bytes))
    return seconds, b"".join(texts).rstrip().rpartition(b"\n")[2].split()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=41)
    rounds = parser.parse_args().rounds
    pairs = [[run(PARSING, has_hook=has_hook)[0] * 1e3 for has_hook in (True, False)] for _ in range(rounds)]
    ours, alone = map(statistics.median, zip(*pairs, strict=True))
    adapting = statistics.median(float(run(ADAPTING, has_hook=True)[1][0]) for _ in range(rounds // 10 + 1)) * 1e3
    added = f"{ours - alone:.0f} ms more, and {adapting:.0f} ms more at `import torch`"
    figure("A script's start, through its argparse", f"{ours:.0f} ms", f"Alone: {alone:.0f} ms", added, "50 ms more")
    ours, alone = ([float(word) * 1e6 for word in run(REPEATING, has_hook=has_hook)[1]] for has_hook in (True, False))
    figure(
        "An empty optimizer step, and a `print`",
        "{:.0f} and {:.0f} µs".format(*ours),
        "Alone: {:.0f} and {:.0f} µs".format(*alone),
    )


if __name__ == "__main__":
    main()
