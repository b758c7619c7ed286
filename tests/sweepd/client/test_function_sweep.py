"""`sweepd.run`, in a script and in a notebook."""

import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

import sweepd
from support import user_warnings, write
from sweepd.client import function_sweep
from sweepd.settings import Settings


@pytest.mark.slow
def test_a_script_sweeps_its_own_function_with_no_main_guard(machine, tmp_path):
    script = """
        import sweepd, helper
        def train(trial):
            sweepd.report(val_loss=abs(sweepd.params()["x"] - helper.BEST) + float(open("offset.txt").read()))
        sweep = sweepd.run(train, parameters={"x": [1, 2, 3]}, budget=3, progress=False)
        print(sweep.name, sweep.best().params, sweep.best().curve())
    """
    write(tmp_path, {"main.py": script, "helper.py": "BEST = 2", "offset.txt": "5"})
    done = subprocess.run(
        [sys.executable, "main.py"], cwd=tmp_path, env=machine.env, capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.stderr) == ("train {'x': 2} [(0, 5.0)]\n", "")


def test_a_function_that_cannot_be_sent_is_explained():
    numbers = (number for number in range(3))
    for function, words in [(lambda trial: next(numbers), "cannot be copied"), (lambda: 0, "one argument")]:
        with pytest.raises(sweepd.SweepdError, match=words):
            sweepd.run(function, {"x": 1})


@pytest.mark.slow
def test_a_notebook_sweeps_a_function_from_a_cell_and_shows_tables(machine, tmp_path):
    manager, kernel = start_new_kernel(cwd=tmp_path, env=machine.env | {"IPYTHONDIR": str(machine.home / "ipython")})

    def run_cell(code):
        outputs = []
        reply = kernel.execute_interactive(code, output_hook=outputs.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [each["content"]["data"].get("text/html", "") for each in outputs if "data" in each["content"]]

    try:
        run_cell("import sweepd, torch\nSHIFT = torch.tensor(2.0)\nclass Net(torch.nn.Linear): pass")
        run_cell("def train(trial):\n    Net(1, 1)\n    return len(trial.params['x']) + SHIFT")
        shown = run_cell("sweep = sweepd.run(train, parameters={'x': ['<b>', 'long one']})")
        assert any("<progress" in html for html in shown)
        assert "Best: trial 0, val_loss 5" in shown[-1]
        for result in ("sweep", "sweep.trials()", "sweep.best()"):
            assert "<td>completed</td><td>5</td><td>100%</td><td>&lt;b&gt;</td>" in run_cell(result)[0]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_folder_that_is_too_large_to_send_is_linked_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"package/__init__.py": "", "a.txt": ""}))
    monkeypatch.setattr("sweepd.shipping.MAX_CODE_FILES", 1)
    with pytest.warns(UserWarning, match="the trials share what is in this folder") as caught:
        loaded = function_sweep._load(lambda trial: 0, {"run": "m:f", "parameters": {"x": 1}}, Settings.load())
    assert set(loaded.spec.data) == {"package", "a.txt"}
    assert len(user_warnings(caught)) == 1, [str(warning) for warning in caught]
