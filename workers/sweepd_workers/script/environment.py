"""The variables that tell a trial's code of its trial."""

import json
import os
import re
import socket
import sys
from pathlib import Path

from sweepd.spec.yaml_values import as_yaml
from sweepd_workers.channel import Task
from sweepd_workers.script.arguments import by_dotted_name

STAND_IN = Path(__file__).parents[1] / "wandb_stand_in"
STAND_IN_VERSION = "0.22.0"  # what Lightning is told
LONGEST_VARIABLE = 30_000  # characters; Linux refuses one of 128 KiB


def script_environment(task: Task) -> dict[str, str]:
    assignment = task.assignment
    singly = {
        f"SWEEPD_PARAM_{re.sub(r'[^A-Z0-9]', '_', name.upper())}": str(value)
        for name, value in by_dotted_name(assignment.params)
    }
    own = dict.fromkeys([task.start_folder, task.working_folder])
    search_path = [*own, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {
        **os.environ,
        **{name: value for name, value in singly.items() if len(value) < LONGEST_VARIABLE},
        **(wandb_environment(task) if assignment.wandb else {}),
        "SWEEPD_PARAMS": json.dumps(assignment.params),
        "SWEEPD_SEED": str(assignment.seed),
        "SWEEPD_DIR": str(task.output_folder),
        "SWEEPD_SWEEP": assignment.sweep,
        "SWEEPD_TRIAL": str(assignment.number),
        "SWEEPD_METRIC": assignment.rules.metric.name,
        "SWEEPD_RUNGS": json.dumps(assignment.rules.rungs),
        "SWEEPD_REPORTS": str(task.reports),
        "SWEEPD_WEIGHTS": json.dumps(task.weights_rules),
        **_rendezvous(),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONPATH": os.pathsep.join(
            map(str, [*([lay_out_stand_in(task)] if assignment.wandb else []), *search_path])
        ),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "PWD": str(task.start_folder),
    }


def _rendezvous() -> dict[str, str]:
    """A port of its own for a script that starts ranks. torchrun takes its defaults from the PET_ variables."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}


def wandb_environment(task: Task) -> dict[str, str]:
    """What W&B's agent sets. The real library would look for the sweep on its server, so it is told of a group."""
    assignment, config = task.assignment, task.staging / "wandb-config.yaml"
    config.write_text(as_yaml({"wandb_version": 1, **{name: {"value": it} for name, it in assignment.params.items()}}))
    return {
        "SWEEPD_WANDB": assignment.wandb or "",
        "WANDB_RUN_GROUP" if assignment.wandb == "real" else "WANDB_SWEEP_ID": assignment.sweep,
        "WANDB_RUN_ID": f"{assignment.sweep}-{assignment.number}-{assignment.attempt}",
        "WANDB_SWEEP_PARAM_PATH": str(config),
        "WANDB_DIR": os.environ.get("WANDB_DIR", str(task.working_folder)),
    }


def lay_out_stand_in(task: Task) -> Path:
    """A folder for `sys.path`, in which it is called `wandb`."""
    site = task.staging / "site"
    site.mkdir()
    (site / "wandb").symlink_to(STAND_IN)
    if task.assignment.wandb == "stand-in":
        (info := site / f"wandb-{STAND_IN_VERSION}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: wandb\nVersion: {STAND_IN_VERSION}\n")
        (info / "top_level.txt").write_text("wandb\n")
    return site
