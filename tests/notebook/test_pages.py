"""Each kind of page, in a browser: on a desk, on a phone, on paper and in the dark."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.checks import CHECKS
from notebook_harness.core.summary import PartSummary, Summary
from notebook_harness.notebook.sections import write_report
from notebook_harness.runs.nightly import links
from notebook_harness.runs.nightly.archive import Archive
from notebook_harness.runs.nightly.night import Night
from notebook_harness.runs.reports import execution
from notebook_harness.runs.reports.folder import ReportFolder
from notebook_harness.runs.reports.planning import Plan
from notebook_harness.validation.environment import EMULATOR
from tests.notebook.looking import brightness, contrast

LIMIT = "empty axes: with n=0 it raises ZeroDivisionError"
#: A4 less its margins, in pixels.
PAPER = 703
SCALE = "__global__ void scale(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * (1 + SLIP * 1e-7f); }"
OVERFLOWING = """scrolled => [...document.querySelectorAll("body *")].filter(element => {
  const box = element.getBoundingClientRect(), holder = element.parentElement.closest(scrolled);
  return element.checkVisibility() && !holder && box.right > innerWidth + 1;
}).map(element => element.outerHTML.slice(0, 80))"""


def summary(name, status="passed", limits=()):
    results = [nh.Result(check, nh.Status.PASSED, "holds", informs=CHECKS[check].informs) for check in CHECKS]
    gpu = list(CHECKS).index("gpu")
    results[gpu] = replace(
        results[gpu], status=nh.Status(status), message=f"{status} on a long line " * 9, limits=limits
    )
    return Summary(name, tuple(results), device=EMULATOR, versions={"python": "3"}, date="2031-02-03T04:05:06+00:00")


def runner_of(summaries):
    def run(jobs):
        for job in jobs:
            write_report(log := nh.NotebookOutput(display=False), found := summaries[job.target])
            yield job, execution.Outcome(found, execution._files(job, found, log.to_notebook()))

    return run


def jobs_of(summaries):
    return [
        execution.Job(s.name, {"target": target}, stem=re.sub(r"\W", "_", target)) for target, s in summaries.items()
    ]


def run_night(archive, **statuses):
    summaries = {f"{file}.py:twin": summary("twin", *status) for file, status in statuses.items()}
    night = Night.start(archive, Plan(jobs_of(summaries), {}, []), 0)
    night.work(runner_of(summaries), lambda _: None)
    night.conclude()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    home = tmp_path_factory.mktemp("site")
    summaries = {f"many.py:layer_{n}": summary(f"layer_{n}") for n in range(30)}
    summaries |= {
        "a.py:twin": summary("twin", limits=(LIMIT,)),
        "z/very_long_name.py:twin": summary("twin", "incomplete"),
    }
    folder = ReportFolder(home / "reports")
    list(folder.fill(folder.place(jobs_of(summaries)), runner_of(summaries)))

    archive = Archive(home / "nightly")
    run_night(archive, a=["failed"], b=["passed"])
    run_night(archive, a=["failed"], b=["crashed"])
    run_night(archive, a=["passed", (LIMIT,)], b=["crashed"])

    wrong = nh.Function(lambda x: x**3, lambda grad, x: 3 * grad * x**2 * (x > 0))
    report = nh.validate(wrong, [("batch", 9)], dims={"batch": [4]}, checks=["reference", "differential"])
    report.save(home / "layer.html")
    failing = tuple(
        replace(result, part=f"blocks.{n}.attention") for n, result in enumerate(summary("", "failed").results)
    )
    parts = [PartSummary(f"blocks.{n}.attention", "Attention", "", 1, 1e-3, failing) for n in range(50)]
    nh.Report(replace(summary("model", "failed"), parts=tuple(parts))).save(home / "model.html")

    x, parameters = np.arange(1, 9, dtype=np.float32), {"SLIP": [0, 2]} | {f"UNUSED_{n}": [1] for n in range(8)}
    kernel, options = nh.Kernel.from_source(SCALE, "scale"), {"block": 8, "grid": 1, "cache": home / "cache"}
    tuned = nh.tune(kernel, [0 * x, x], parameters, expected={"y": x}, budget=1e-9, validation=False, **options)
    tuned.save(home / "tuning.html")
    (home / "frame.html").write_text(tuned._repr_html_(), encoding="utf-8")
    return home


def test_every_kind_of_page_is_whole_and_says_where_and_when(site, browser):
    page = browser.new_page()
    for name in ("reports/index", "reports/twin", "nightly/index", "layer", "model", "tuning"):
        page.emulate_media(media="screen", color_scheme="light")
        page.goto((site / f"{name}.html").as_uri())
        beside = page.locator(".verdict").first.inner_text()
        assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", beside), name
        assert ("on the CPU, with no kernel" if name == "layer" else "emulator on the CPU, not on a GPU") in beside
        if name.startswith(("reports", "nightly")):
            assert LIMIT in page.locator(".verdict ~ ul", has_text=LIMIT).first.inner_text()
        for media, scheme, width in (("screen", "light", 1100), ("screen", "dark", 400), ("print", "dark", PAPER)):
            page.emulate_media(media=media, color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 900})
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{name.replace('/', '-')}-{width}.png", full_page=True)
            page.evaluate("open => document.querySelectorAll('details').forEach(d => d.open = open)", True)
            # On a screen a table scrolls by itself. On paper nothing can.
            scrolled = "table:not(.grid), .source" if media == "screen" else "nothing"
            assert page.evaluate(OVERFLOWING, scrolled) == [], (name, width)
            assert (brightness(page.locator("body")) < 0.1) == (width == 400), name
            assert min(map(contrast, [page.locator("h1"), *page.locator("b:visible").all()[:6]])) >= 4.5, name
            page.evaluate("open => document.querySelectorAll('details').forEach(d => d.open = open)", False)


def test_the_index_leads_with_failures_and_can_be_filtered_and_followed(site, browser):
    page = browser.new_page(viewport={"width": 1300, "height": 500})
    page.goto((site / "reports" / "index.html").as_uri())
    rows = page.locator("tbody tr:visible")
    assert re.match(r"twin\s+NOT OK\s+z/very_long_name.py:twin", rows.first.inner_text())
    assert "twin (z/very_long_name.py:twin): gpu incomplete" in page.locator("li").first.inner_text()
    assert page.locator("td[data-label=gpu]").last.inner_text().split() == ["passed", "emulator"]
    assert all(check.purpose in page.inner_text("dl") for check in CHECKS.values())
    rows.last.scroll_into_view_if_needed()
    assert page.locator("th").first.bounding_box()["y"] == pytest.approx(0, abs=1)
    for typed, count in (("LAYER_2", 11), ("not ok", 1), ("Ok", 31), ("", 32), ("a.py", 1)):
        page.get_by_label("Filter").fill(typed)
        assert rows.count() == count
    page.emulate_media(media="print")  # paper has no filter box, to say that rows are missing
    assert rows.count() == 32
    page.emulate_media(media="screen")
    rows.get_by_role("link", name="twin").click()
    page.get_by_role("link", name="All layers").click()
    assert page.inner_text("h1") == "Layer reports"


def test_nights_link_to_each_other_and_a_fix_to_its_failure(site, browser):
    page = browser.new_page()
    page.goto((site / "nightly" / "index.html").as_uri())
    assert f"new limit twin (a.py:twin) gpu {LIMIT}" in " ".join(page.inner_text("body").split())
    page.get_by_role("link", name="fixed").click()
    assert "twin is NOT OK" in page.inner_text(".verdict")
    for link, number in (("All layers", 2), ("← run 1", 1), ("run 2 →", 2), ("run 3 →", 3)):
        page.get_by_role("link", name=link).click()
        assert page.inner_text("h1") == f"Nightly run {number}"


def test_no_link_leads_to_a_run_that_was_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("notebook_harness.runs.nightly.summary.trends", lambda *_: [])
    for status in ("failed", "passed"):
        run_night(archive := Archive(tmp_path), a=[status])
    archive.prune(keep=1)
    links.mend(archive, every_run=True)
    for path in tmp_path.rglob("*.html"):
        for address in re.findall(r'<a href="([^"#]+)', path.read_text(encoding="utf-8")):
            assert Path(path.parent, address).exists(), (path, address)


def test_a_model_lists_every_failing_layer_and_a_tuning_marks_what_is_over_budget(site):
    failing = (site / "model.html").read_text(encoding="utf-8").partition("Layers that fail: 50 of 50")[2]
    assert failing.partition("All 50 rows")[0].count("<tr><td") == 50
    assert "10 more" in failing
    every = (site / "tuning.html").read_text(encoding="utf-8").partition("Every configuration")[2]
    assert re.findall(r">(ok|over budget)<", every) == ["ok", "over budget"]
    assert re.findall(r"<td>(ok|over budget)<", (site / "frame.html").read_text(encoding="utf-8"))[1] == "over budget"


def test_limits_show_under_the_verdict_in_jupyter():
    report = nh.Report(replace(summary("layer", limits=(LIMIT,)), largest_sizes={"n": 9}))
    for shown in (report._repr_mimebundle_()["text/html"], report.explore().children[0].value):
        assert (
            shown.index("layer is ok")
            < shown.index("tried: n=9")
            < shown.index(LIMIT)
            < (shown + "<table").index("<table")
        )
