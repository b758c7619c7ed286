"""`sweepd init`, `sweepd run --try`, `sweepd doctor`, and completion in the shell."""

import pytest
import yaml

import sweepd
from command_line import command, command_json
from support import ROOT, assignment, write
from sweepd.protocol import Report
from sweepd.scripts.draft import draft
from sweepd.spec.document import read_document
from sweepd_workers import local

SCRIPT = """
    import argparse, signal
    open("ran", "w")
    parser = argparse.ArgumentParser()
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("-b", "--batch-size", type=int, default=64)
    parser.add_argument("--optimizer", choices=["adam", "sgd"], default="adam")
    parser.add_argument("--note", default="a\\nb: 1")
    parser.add_argument("--out", default=str(__file__))
    args = parser.parse_args()
    for epoch in range(3):
        print("Epoch {}: loss {:.2f}, validation accuracy {}".format(epoch, 1.0, args.batch_size))
    signal.pause()
"""


def test_init_reads_a_script_and_try_shows_what_is_understood(machine, tmp_path):
    write(tmp_path, {"train.py": SCRIPT})
    command(machine, "init", cwd=tmp_path)
    checked = command_json(machine, "check", tmp_path / "sweep.yaml")
    parameters = checked["sweep"]["parameters"]
    assert (checked["warnings"], checked["sweep"]["metric"]["goal"]) == ([], "maximize")
    assert (parameters["learning_rate"]["min"], parameters["batch_size"]["values"]) == (1e-5, [32, 64, 128])
    assert "name a new file" in command(machine, "init", cwd=tmp_path, status=2).stderr

    tried = machine.run("run", tmp_path / "sweep.yaml", "--try")
    assert "--batch-size=64" in tried.stderr
    assert "validation_accuracy  64 (3 reports; the sweep will maximize this), from printed text" in tried.stdout
    assert "(the parser's --batch-size)" in tried.stdout
    assert [path for path in (tmp_path / "ran", machine.home / "sweepd.db") if path.exists()] == []


@pytest.mark.parametrize("example", ["argparse", "hydra", "wandb", "digits"])
def test_init_suits_each_example(machine, example):
    command(machine, "init", ROOT / "examples" / example / "train.py", "-o", path := machine.home.with_name("new.yaml"))
    made, own = read_document(path).content, read_document(ROOT / "examples" / example / "sweep.yaml").content
    assert ("run" in made, "wandb" in made, "hydra}" in made.get("command", "")) == (
        "run" in own,
        "method" in own,
        example == "hydra",
    )
    assert ("\n# fuse: auto" in path.read_text()) == (example == "digits")
    assert made["metric"]["name"] == ("val/loss" if example == "wandb" else "val_loss")


DRAFTS = {
    "constants": (
        {
            "t.py": "learning_rate = 6e-4\nexec(open('conf.py').read())\nprint('val loss', 1)",
            "conf.py": "import sys\nsys.argv",
        },
        {
            "command": "python t.py {args:plain}",
            "parameters": {"learning_rate": {"min": 2e-5, "max": 0.02, "log": True}},
        },
    ),
    "a sibling's wandb": (
        {"t.py": "import logs", "logs.py": "import wandb\nwandb.log({'val/acc': 1})"},
        {"wandb": "stand-in", "metric": {"name": "val/acc", "goal": "maximize"}},
    ),
    "a sum of texts": (
        {"t.py": "print(f'Training loss: {a}')\nprint('Validation loss: ' + str(b))"},
        {"metric": {"name": "val_loss", "goal": "minimize"}},
    ),
    "a dataclass": (
        {"t.py": "import tyro, wandb\n@dataclass\nclass A:\n  dropout: float = 0.1\nw.log('loss'), w.log('return')"},
        {"command": "python t.py {args:plain}", "metric": {"name": "return", "goal": "maximize"}},
    ),
    "no usual flag": ({"t.py": "p.add_argument('--gamma', default=0.9)"}, {"parameters": {"gamma": [0.9]}}),
    "endless": ({"t.py": "while True:\n  loss.backward()"}, {"resources": {"time": "10m"}}),
    "its own folder": (
        {"a/t.py": "open('words.txt')", "a/words.txt": ""},
        {"command": "python t.py {args}", "cwd": "a"},
    ),
}


@pytest.mark.parametrize("kind", DRAFTS)
def test_init_drafts_for_scripts_of_each_kind(tmp_path, kind):
    files, expected = DRAFTS[kind]
    drafted = yaml.safe_load(draft(write(tmp_path, files) / next(iter(files)), tmp_path))
    assert {key: drafted.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("flag", "saving", "resume"),
    [
        (
            "'--resume', default=''",
            "torch.save(s, f'{args.out}/epoch_{n}.pt')",
            ["runs/epoch_*.pt", "--resume {checkpoint}"],
        ),
        ("'--resume', '-r', action='store_true'", "torch.save(s, './ckpt/net.pth')", ["ckpt/net.pth", "--resume"]),
        (
            "'--resume-from'",
            "def save(s, name='last.tar'):\n  torch.save(s, 'best.tar'), torch.save(s, os.path.join(args.out, name))",
            ["runs/last.tar", "--resume-from {checkpoint}"],
        ),
        ("'--resume'", "torch.save(s, path)", None),
        ("'--resume', type=int, default=0", "torch.save(s, 'last.pt')", None),
        ("'--seed'", "torch.save(s, 'last.pt')", None),
    ],
)
def test_init_drafts_how_a_script_resumes(tmp_path, monkeypatch, flag, saving, resume):
    monkeypatch.setattr("sweepd.scripts.draft.ask_parser", lambda script: [])
    script = f"p.add_argument({flag})\np.add_argument('--out', default='runs')\nargs = p.parse_args()\n{saving}"
    drafted = draft(write(tmp_path, {"train.py": script}) / "train.py", tmp_path)
    assert [*yaml.safe_load(drafted).get("resume", {}).values()] == (resume or [])
    assert ("resume: {" in drafted) == ("resume" in flag and "int" not in flag)


def test_try_names_a_metric_that_was_not_found(machine, tmp_path):
    write(tmp_path, {"sweep.yaml": "command: echo eval_loss={x}\nparameters: {x: 1}"})
    assert "did you mean `eval_loss`?" in machine.run("run", tmp_path / "sweep.yaml", "--try", status=1).stdout


def test_try_waits_for_a_late_first_evaluation_and_never_offers_the_training_loss(monkeypatch):
    monkeypatch.setattr(local, "USUAL_SECONDS", 0)
    link = local.TryContext((task := assignment()).rules)
    link.send(Report(values={"loss": (0, 1.0)}, position=1), verdict_due=False)
    assert link.stopped() is None
    monkeypatch.setattr(local, "LONGEST_SECONDS", 0)
    assert local._findings(task, link, link.stopped())[-1].endswith("it may come later.")


def test_try_stops_a_function_early(machine, tmp_path):
    code = "def train(trial):\n  while True: trial.report(val_loss=1)"
    write(tmp_path, {"train.py": code, "sweep.yaml": "run: train.py:train\nparameters: {x: 1}"})
    assert "It works" in machine.run("run", tmp_path / "sweep.yaml", "--try").stdout


@pytest.mark.slow
def test_doctor_finds_what_is_wrong_and_the_shell_completes(machine, tmp_path):
    url = machine.serve().url
    broken = {"PYTHONPATH": str(write(tmp_path, {"torch.py": "raise OSError('libcudart is missing')"}))}
    found = machine.json("doctor", "--server", url, "--token", "wrong", env=broken, status=1)
    assert [each["check"] for each in found if each["verdict"] == "problem"] == ["torch", "token"]
    assert "libcudart" in found[0]["detail"]
    assert [each["check"] for each in machine.json("doctor")] == ["torch", "CUDA", "server", "token", "home", "scratch"]

    sweepd.Client(home=machine.home).submit({"name": "digits", "run": "m:f", "parameters": {"x": 1}})
    for words, word in [("sweepd doc", "doctor"), ("sweepd best dig", "digits")]:
        asked = {"_SWEEPD_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        assert word in machine.run(env=asked).stdout.split()
