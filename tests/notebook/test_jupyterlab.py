"""Drives the magics and the explorer in a real JupyterLab, which listens on loopback only."""

import json
import re
import secrets
from contextlib import suppress

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

from tests.runs.processes import PATIENCE, started, wait_for

KERNEL = """%%cuda
__global__ void twice(float* y, const float* x, int n) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  {}
}}"""
LAYER = """import time, numpy as np, notebook_harness as nh
def layer(x):
    x = np.ascontiguousarray(x)
    y = nh.empty(x.shape, x.dtype)
    if x.size:
        twice(y, x, x.size, grid=-(-x.size // 32), block=32)
    return y
spec = nh.Spec(layer, [("batch", 3, 5)], reference=lambda x: 2 * x, checks=["reference", "gpu"])"""


class Lab:
    def __init__(self, page):
        self.page = page

    def command(self, name):
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)

    def run(self, number, source=None):
        """Types `source` into a cell and runs it. Gives the cell's output area."""
        cell = self.page.locator(".jp-CodeCell").nth(number)
        editor = cell.locator(".cm-content")
        editor.click()
        if source is not None:
            self.page.keyboard.press("ControlOrMeta+a")
            self.page.keyboard.insert_text(source)
        self.page.keyboard.press("ControlOrMeta+Enter")
        return cell.locator(".jp-Cell-outputArea")


@pytest.fixture
def lab(browser, tmp_path):
    cells = [nbformat.v4.new_code_cell() for _ in range(6)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "work.ipynb")
    token, own = secrets.token_hex(), tmp_path / ".jupyter"
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        "--expose-app-in-browser",
        # These three would go to the network.
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    folders = {f"JUPYTER_{kind}_DIR": str(own / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    with started("jupyterlab", *options, cwd=tmp_path, log=tmp_path / "log", IPYTHONDIR=str(own), **folders) as server:
        about = wait_for(lambda: [text for path in own.glob("RUNTIME/jpserver-*.json") if (text := path.read_text())])
        page = browser.new_page(viewport={"width": 1400, "height": 2000})
        page.set_default_timeout(PATIENCE * 1000)
        expect.set_options(timeout=PATIENCE * 1000)
        page.goto(f"{json.loads(about[0])['url']}lab/tree/work.ipynb?token={token}")
        try:
            page.get_by_text("| Idle").wait_for()
            yield Lab(page)
        finally:
            for process in psutil.Process(server.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_a_kernel_is_written_explored_debugged_and_fixed(lab):
    expect(lab.run(0, "%load_ext notebook_harness\n6 * 7")).to_contain_text("42")
    expect(lab.run(1, KERNEL.format("y[i] = oops;"))).to_contain_text(re.compile(r'<source>:4: error.*"oops"'))
    expect(lab.run(1, KERNEL.format("y[i] = 2 * x[i];"))).to_contain_text("Compiled twice")
    lab.run(2, LAYER)
    expect(lab.run(3, "report = %validate spec\nreport")).to_contain_text("layer is NOT OK")
    explorer = lab.run(4, "report.explore()")
    explorer.get_by_label("check").select_option("gpu (failed)")
    expect(explorer.locator("pre b")).to_have_text(re.compile(r"▶\s+4\s+y\[i\] = 2 \* x\[i\];"))

    lab.run(1, KERNEL.format("if (i < n) y[i] = i == 22 ? 7 : 2 * x[i];"))
    expect(lab.run(3)).to_contain_text("1 passed, 1 failed")
    lab.run(4)
    expect(explorer).to_contain_text("at [1, 1, 2]: got 7, expected")
    case, picture = explorer.get_by_label("case"), explorer.locator("img")
    expect(picture).to_have_attribute("src", re.compile("."))
    before = picture.get_attribute("src")
    case.select_option(case.locator("option", has_text="batch=4 float32 normal").first.get_attribute("value"))
    expect(explorer).to_contain_text("at [1, 1, 2]: got 7, expected")
    expect(picture).not_to_have_attribute("src", before)  # until then, the sliders are the last case's
    before = picture.get_attribute("src")
    explorer.locator(".noUi-handle").first.press("ArrowRight")
    expect(explorer).to_contain_text("at [2, 1, 2]: got")
    expect(picture).not_to_have_attribute("src", before)
    explorer.get_by_role("button", name="Jump to worst").click()
    expect(explorer.locator("b", has_text="at [1, 1, 2]")).to_be_visible()
    wait_for(lambda: picture.evaluate("image => image.naturalWidth") > 900)

    expect(lab.run(4, "report.failure().rerun()")).to_contain_text("AssertionError: reference  FAILED")
    debugger = lab.run(5, "%debug")
    # An answered prompt can linger beside the next, so each step waits for its own to appear last.
    for typed, screen in (("p y.flat[22] * 6", r"ipdb>\s*$"), ("quit", r"42\.0[\s\S]*ipdb>\s*$")):
        expect(debugger).to_contain_text(re.compile(screen))
        debugger.locator("input").last.fill(typed)
        debugger.locator("input").last.press("Enter")
    expect(lab.page.locator(".jp-CodeCell").nth(5).locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))

    slow = lab.run(4, "%validate lambda x: time.sleep(0.2) or x, [('batch', 'n')]")
    expect(slow).to_contain_text(re.compile(r"Validating .*check \d+ of \d+"))
    lab.command("notebook:interrupt-kernel")
    expect(slow).to_contain_text("KeyboardInterrupt")

    lab.run(1, KERNEL.format("if (i < n) y[i] = 2 * x[i];"))
    expect(lab.run(3)).to_contain_text("layer is ok")
