"""The page that lists every report in a folder."""

from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

from notebook_harness.notebook import markup
from notebook_harness.notebook.badges import AMBER, badge_of, banner, layer_verdict
from notebook_harness.notebook.markup import Html, join, tag
from notebook_harness.notebook.scrubbing import Scrubber
from notebook_harness.runs.process.journal import NO_RESULT
from notebook_harness.runs.reports.stored import StoredReport

_TITLE = "Layer reports"
#: Ten checks and a target need more room than a report's text does.
_STYLE = "body { max-width: 1440px; } table { font-size: 13px; line-height: 1.3; } th, td { padding-right: .55rem; }"


def verdict(reports: Collection[StoredReport]) -> str:
    good = [report for report in reports if report.summary.ok]
    caveats = {
        "only measured and NOT VERIFIED": sum(report.summary.only_measured for report in good),
        "only in a narrowed run": sum(bool(report.narrowed) and not report.summary.only_measured for report in good),
    }
    listed = " and ".join(f"{count} {caveat}" for caveat, count in caveats.items() if count)
    return f"{len(good)} of {len(reports)} layers are ok" + (f", but {listed}" if listed else "")


def index_page(folder: Path, reports: Collection[StoredReport]) -> str:
    """A table of layers by checks, those that aren't ok first."""
    ordered = sorted(reports, key=lambda report: (report.summary.ok, not report.narrowed, report.stem.casefold()))
    checks = list(
        dict.fromkeys(result.check for report in _fullest_first(ordered) for result in report.summary.results)
    )
    all_ok, scrubber = all(report.summary.ok for report in reports), Scrubber()
    problems = [
        join([_link(folder, report, f"{report.summary.name}, {r.check}", r.check), f": {r.headline}"])
        for report in ordered
        for r in report.summary.failures
        if not r.message.startswith(NO_RESULT)
    ]
    devices = ", ".join(sorted({report.summary.device for report in reports if report.summary.device}))
    table = markup.table(
        ("layer", "verdict", "target and date", *checks, "files"), [_row(folder, report, checks) for report in ordered]
    )
    parts = [
        tag("h1", _TITLE),
        banner(verdict(reports), all_ok, AMBER if all_ok and any(report.narrowed for report in reports) else ""),
        tag("div", table, class_="output_subarea"),
        markup.bullets(problems) if problems else "",
        tag(
            "p",
            f"Kernels ran on: {devices}. " if devices else "",
            "A dash is a check that was not run. Each report lists what went unverified.",
        ),
    ]
    return markup.page(_TITLE, scrubber.paths(join(parts, "\n")), _STYLE)  # an old report may hold paths


def _fullest_first(reports: list[StoredReport]) -> list[StoredReport]:
    return sorted(reports, key=lambda report: (bool(report.narrowed), not report.summary.ok))


def _row(folder: Path, report: StoredReport, checks: list[str]) -> list[object]:
    def small(text: str, style: str) -> Html:
        return tag("div", tag("small", text, style=style))

    word, colour = layer_verdict(report.summary)
    by_check = {result.check: result for result in report.summary.results}
    origin = [
        small(report.target or "not from a command", "overflow-wrap: anywhere"),
        small(f"{report.date:%Y-%m-%d %H:%M} UTC", "white-space: nowrap"),
        small(report.narrowed, f"overflow-wrap: anywhere; color: {AMBER}") if report.narrowed else "",
    ]
    narrowed = small("narrowed", f"color: {AMBER}") if report.narrowed else ""
    suffixes = [suffix for suffix in ("ipynb", "json") if (folder / f"{report.stem}.{suffix}").exists()]
    return [
        _link(folder, report, report.summary.name),
        join([tag("b", word, style=f"color: {colour}"), narrowed]),
        join(origin),
        *(_link(folder, report, badge_of(by_check[c]), c) if c in by_check else "–" for c in checks),
        join((markup.link(quote(f"{report.stem}.{s}", errors="surrogateescape"), s) for s in suffixes), " "),
    ]


def _link(folder: Path, report: StoredReport, text: object, anchor: str = "") -> Html:
    if not (folder / f"{report.stem}.html").exists():
        return markup.escape(text)
    return markup.link(quote(f"{report.stem}.html", errors="surrogateescape") + (f"#{anchor}" if anchor else ""), text)
