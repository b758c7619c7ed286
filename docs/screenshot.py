"""Runs the example sweep and photographs its page for the README: `make screenshot`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
SWEEPD = [sys.executable, "-m", "sweepd"]


def photograph(link: str, path: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 900}, device_scale_factor=1.5)
        page.goto(link)
        page.locator(".chart canvas").wait_for()
        page.screenshot(path=path)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SWEEPD_")}
        env["SWEEPD_HOME"] = home
        run = [*SWEEPD, "run", str(ROOT / "examples/digits/sweep.yaml"), "--json"]
        sweep = json.loads(subprocess.check_output(run, env=env))
        with subprocess.Popen([*SWEEPD, "serve", "--port", "0"], env=env, stderr=subprocess.PIPE, text=True) as server:
            try:
                link = re.search(r"http\S+", server.stderr.readline())[0]
                photograph(f"{link}&sweep={sweep['id']}", ROOT / "docs/page.png")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
