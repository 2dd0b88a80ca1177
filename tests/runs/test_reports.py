import json

import nbformat
import pytest
from nbclient import NotebookClient

import notebook_harness as nh
from notebook_harness.notebook.export import stored_summary
from notebook_harness.runs.kernel import kernel_manager
from notebook_harness.runs.limits import Guard, Limits

UNRULY = """
import os, time, numpy as np, notebook_harness as nh
specs = [
    nh.Spec(lambda x: os._exit(0), [("batch",)], name="dies"),
    nh.Spec(np.sin, [("batch",)], name="../<i>{index}"),
]
hangs = nh.Spec(lambda x: time.sleep(1000), [("batch",)], name="hangs")
"""


def without_times(summary):
    record = summary.to_json()
    return {**record, "results": [{**result, "seconds": 0} for result in record["results"]]}


def test_reports_are_written_rerun_alike_and_open_offline(command, browser, tmp_path, tmp_path_factory):
    out = tmp_path / "out {0}"
    done = command("report", "gelu", "examples/softmax.py:faulty", "--out", out, "--jobs", 2)
    assert done.returncode == 1, done.stdout + done.stderr
    assert json.loads((out / "gelu.json").read_text())["ok"]

    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((out / "index.html").as_uri())
    assert page.locator("tbody tr td:first-child").all_inner_texts() == ["softmax_faulty", "gelu"]
    page.get_by_role("link", name="softmax_faulty", exact=True).click()
    assert "softmax.cu:32" in page.inner_text("body")
    assert page.locator("h2").first.inner_text() == "Reference Implementation"  # a failure comes first
    page.goto((out / "gelu.html").as_uri())
    assert all(
        words in page.inner_text("body") for words in ("gelu is ok", "x · Φ(x)", "emulator", "never ran on a GPU")
    )
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 4
    assert all(widths)
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
    assert all(url.startswith(("file:", "data:")) for url in requests)

    notebook = nbformat.read(out / "softmax_faulty.ipynb", 4)
    nbformat.validate(notebook)
    manager = kernel_manager(Guard(tmp_path_factory.mktemp("k"), Limits()))
    NotebookClient(notebook, kernel_manager_class=manager, resources={"metadata": {"path": out}}).execute()
    assert without_times(stored_summary(notebook)) == without_times(nh.Report.load(out / "softmax_faulty.json").summary)


@pytest.fixture
def unruly(tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    return tmp_path


def test_a_dead_kernel_is_a_crash_and_the_rest_finish(command, unruly):
    assert command("report", "unruly.py:specs", "--jobs", 1, cwd=unruly).returncode == 1
    dead = nh.Report.load(unruly / "reports" / "dies.ipynb")
    assert {result.status for result in dead.results} == {"crashed"}
    assert "exit status 0" in (unruly / "reports" / "dies.html").read_text()
    assert nh.Report.load(unruly / "reports" / "i_index.json").ok
    assert "../&lt;i&gt;{index}" in (unruly / "reports" / "index.html").read_text()


def test_a_hung_kernel_is_stopped(command, unruly):
    done = command("report", "unruly.py:hangs", "--timeout", 3, cwd=unruly)
    assert done.returncode == 1
    assert "still running after 3 s" in done.stdout
