"""The page in Chromium, on sweeps that real workers run. Any error in its console fails a test."""

import json
import os
import re
import urllib.request

import pytest
from playwright.sync_api import expect

from support import Machine, write, write_sweep
from sweepd import Client

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("site")) as machine:
        machine.server = machine.serve()
        machine.start("worker")
        with Client(home=machine.home) as machine.client:
            yield machine


def visit(page, site, sweep):
    page.goto(f"{site.server.link}&sweep={sweep.id}")
    return page.get_by_role("table", name="Trials").locator("tbody")


def painted_share(page):
    """How much of the chart has the colour of a completed or a running trial."""
    return page.locator(".chart canvas").evaluate("""canvas => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        let vivid = 0;
        for (let i = 0; i < data.length; i += 4) vivid += data[i + 3] > 0 && data[i + 1] - data[i] > 50;
        return vivid / (data.length / 4);
    }""")


def test_signing_in_and_out_of_reach(page, machine):
    page.expected += ["401", "ERR_CONNECTION"]
    server = machine.serve()
    page.goto(f"{server.url}/?code=1-expired")
    expect(page.get_by_role("alert")).to_have_text("That link has expired.")
    for token, answer in [("wrong", "not this server's token"), (machine.token, "No sweeps yet")]:
        page.get_by_label("token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text(answer)).to_be_visible()
    assert page.url == f"{server.url}/"
    server.stop()
    expect(page.get_by_role("status")).to_contain_text("The server is not answering")


def test_curves_states_and_the_best_trial_follow_a_live_sweep(page, site, tmp_path):
    code = """
        import os
        def train(trial):
            for step in trial.steps(10):
                trial.report(loss=trial.params["x"] / (step + 1), val_loss=trial.params["x"] - step)
                if (trial.number, step) == (0, 4):
                    open(os.environ["GATE"]).read()
    """
    os.mkfifo(tmp_path / "gate")
    sweep = site.client.submit(
        write_sweep(tmp_path, code, parameters={"x": [3, 2]}, env={"GATE": str(tmp_path / "gate")})
    )
    rows = visit(page, site, sweep)
    with (tmp_path / "gate").open("w"):
        expect(page.get_by_role("img", name="loss: 1 curves, 5 points")).to_be_visible()
        expect(rows).to_contain_text(["runninglog50%"])
        expect(page.get_by_label("Best trial")).to_contain_text("No trial has completed yet")

    expect(page.get_by_role("img", name="loss: 2 curves, 20 points")).to_be_visible()
    expect(rows).to_contain_text(["1 bestcompleted", "0completed"])
    expect(page.get_by_label("Best trial")).to_contain_text("#1-7 val_lossx2")
    assert painted_share(page) > 0.002
    page.get_by_label("Metric").select_option("val_loss")
    expect(page.get_by_role("img", name="val_loss: 2 curves")).to_be_visible()
    expect(page.get_by_label("log scale")).to_be_disabled()
    rows.last.hover()
    expect(page.get_by_text("Trial 0, completed: -6 at 100%")).to_be_visible()


def test_a_sweep_of_deaths_explains_itself_and_its_text_stays_text(page, site, tmp_path):
    code = """
        def train(trial):
            print("10%\\r\\x1b[31m" + str(trial.params["x"]))
            trial.report(val_loss=float("nan")) if trial.number else int(trial.params["x"])
    """
    sweep = site.client.submit(write_sweep(tmp_path, code, name=MARKUP, parameters={"x": [MARKUP, None]})).wait(90)
    page.goto(site.server.link)
    page.get_by_role("link", name=MARKUP).click()
    rows = page.get_by_role("table", name="Trials").locator("tbody")
    expect(rows).to_contain_text([f"invalid literal for int() with base 10: '{MARKUP}'", "val_loss was NaN at step 0"])
    expect(page.get_by_label("Best trial")).to_contain_text("No trial completed (1 nan and 1 failed)")
    expect(page.get_by_label("Curves")).to_contain_text("No finite val_loss has been reported")
    page.get_by_role("button", name="Log of trial 0").click()
    expect(page.locator("pre")).to_have_text(re.compile(f"^{re.escape(MARKUP)}\nTraceback"))
    page.set_viewport_size({"width": 390, "height": 3000})
    expect(rows.get_by_text("was NaN at step 0")).to_be_in_viewport(ratio=1)
    expect(page.locator("main img")).to_have_count(0)
    assert page.url.endswith(f"#/sweeps/{sweep.id}")


@pytest.mark.parametrize("curve", ["[0.5]", "[1e-30, 1e300]", "[0.0, 0.0]", "[2.0, 2.0, 2.0]", "[-1e308, 1e308]"])
def test_a_lone_trial_with_an_odd_curve_is_drawn(page, site, tmp_path, curve):
    code = f"def train(trial):\n  for value in {curve}: trial.report(val_loss=value)"
    visit(page, site, site.client.submit(write_sweep(tmp_path, code)).wait(90))
    expect(page.get_by_role("img", name="val_loss: 1 curves")).to_be_visible()
    assert painted_share(page) > 0


def test_one_huge_curve_does_not_flatten_the_rest(page, site, tmp_path):
    code = "def train(trial): trial.report(val_loss=trial.params['x'])"
    visit(page, site, site.client.submit(write_sweep(tmp_path, code, parameters={"x": [1e16, 1, 2]})).wait(90))
    expect(page.get_by_role("img", name="3 curves, 3 points, shown up to 2.")).to_be_visible()


def test_a_sweep_that_is_not_there_is_said_to_be_missing(page, site):
    page.expected.append("404")
    page.goto(f"{site.server.link}&sweep=nope")
    expect(page.get_by_text("There is no sweep nope")).to_be_visible()


@pytest.mark.slow
def test_on_postgres_with_two_workers_the_api_client_command_line_and_page_agree(
    page, machine, new_postgres_database, tmp_path
):
    code = """
        import os
        def train(trial):
            if trial.number < 2:  # the first two meet, so they are on different workers
                open(os.environ["MEETING"], "rw"[trial.number]).close()
            for step in trial.steps(9):
                trial.report(val_loss=(trial.params["x"] - 3) ** 2 + 1 / (step + 1))
    """
    write(tmp_path, {"bowl.py": code})
    os.mkfifo(tmp_path / "meeting")
    server = machine.serve("--db", new_postgres_database(), env={"SWEEPD_TOKEN": "shared"})

    def http(path, body=None):
        headers = {"Authorization": "Bearer shared", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{server.url}/api/v1{path}", body and json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    document = {"run": "bowl:train", "parameters": {"x": {"min": 0.0, "max": 10}}, "budget": {"trials": 16}}
    sweep_id = http("/sweeps", {**document, "env": {"MEETING": str(tmp_path / "meeting")}})["id"]
    remote = {"SWEEPD_SERVER": server.url, "SWEEPD_TOKEN": "shared", "PYTHONPATH": str(tmp_path)}
    workers = [machine.start("worker", "--exit-when-idle", "--home", tmp_path / name, env=remote) for name in "ab"]
    assert [worker.wait(120) for worker in workers] == [0, 0]

    trials = http(f"/sweeps/{sweep_id}/trials")["items"]
    best = min((trial for trial in trials if trial["state"] == "completed"), key=lambda trial: trial["value"])
    assert (len(trials), len({trial["worker"] for trial in trials})) == (16, 2)
    assert http(f"/sweeps/{sweep_id}")["best"] == machine.json("best", sweep_id, env=remote) == best
    from_client = Client(server.url, token="shared").sweep(sweep_id).wait().best()
    assert (from_client.number, from_client.value, from_client.params) == (
        best["number"],
        best["value"],
        best["params"],
    )
    page.goto(f"{server.url}/?token=shared")
    page.get_by_role("link", name="sweep", exact=True).click()
    expect(page.get_by_label("Best trial")).to_contain_text(f"#{best['number']}{best['value']:.4g} val_loss")
