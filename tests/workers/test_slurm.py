"""What a Slurm job asks for. tests/system/test_clusters.py runs a real Slurm."""

import pytest

from sweepd.spec.sections import Resources
from sweepd_workers import slurm

ANSWERS = {
    "--format=%P %c %G": "big* 64 gpu:a100:4(S:0-1)\nthin 8 gpu:1080ti:2,gpu:2\nset 64 gpu:4\ncpu 32 (null)\n",
    "partition": "PartitionName=big Default=YES\nPartitionName=set Default=NO JobDefaults=DefCpuPerGPU=16\n",
    "config": "",
}


@pytest.mark.parametrize(
    ("partition", "gpus", "slots", "own", "asked"),
    [
        (None, None, 1, [], ["--cpus-per-task=4"]),
        (None, "a100:2", 6, [], ["--cpus-per-task=12"]),
        ("thin", "4", 1, [], ["--cpus-per-task=8"]),
        ("set", "1", 1, [], []),
        ("cpu", None, 50, [], ["--cpus-per-task=32"]),
        (None, None, 1, ["--gpus=2"], ["--cpus-per-gpu=4"]),
        (None, None, 1, ["--gpus=2", "-c8"], []),
        (None, None, 1, ["--cpus-per-gpu=2"], ["--cpus-per-gpu=2"]),
    ],
)
def test_a_job_asks_for_one_node_and_its_share_of_the_cores(partition, gpus, slots, own, asked, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_call", lambda command: ANSWERS[command[-1]])
    options = slurm._options(slurm.JobArray(1, partition, gpus, None, str(slots), 25, own), tmp_path, Resources())
    assert "--nodes=1" in options
    assert [option for option in options if option.startswith("--cpus")] == asked
