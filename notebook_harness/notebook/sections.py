"""A layer's report: the verdict, then a section per check, failures first."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from notebook_harness.checks import CHECKS
from notebook_harness.core.result import Comparison, Finding, Listing, Plot, Result, Status, Table
from notebook_harness.core.summary import MIME_TYPE, Summary
from notebook_harness.notebook import markup, model_sections
from notebook_harness.notebook.badges import RED, badge, badge_of, banner, layer_verdict
from notebook_harness.notebook.markup import Html, join, tag
from notebook_harness.notebook.output import NotebookOutput, encoded_png
from notebook_harness.numerics.statistics import ErrorStats

_CASES_SHOWN = 6
#: A longer table is folded, and a larger graph is not drawn.
_ROWS_SHOWN, _BOXES_DRAWN = 24, 80
_CASE_COLUMNS = ("#", "case", "verdict", "worst array", "error", "allowed", "error ÷ allowed", "would catch")


def _failures_first(summary: Summary) -> list[Result]:
    def rank(result: Result) -> tuple[bool, ...]:
        return not result.status.is_failure, summary.explained_by(result) is not None, result.status == Status.SKIPPED

    return sorted(summary.results, key=rank)


def _heading(result: Result) -> str:
    return CHECKS[result.check].heading if result.check in CHECKS else result.check.capitalize()


def _finding(result: Result) -> Html:
    # A part called "0" or "output" isn't named by "the gradient of input 0" or "the output is wrong".
    unnamed = result.part and (result.part not in result.headline or f"in part {result.part}:" in result.message)
    return join([tag("b", f"in {result.part}: ") if unnamed else "", result.headline])


def _overview(summary: Summary, linked: bool) -> Html:
    rows = [
        (
            markup.link(f"#{result.check}", _heading(result)) if linked else result.check,
            badge_of(result),
            _finding(result),
        )
        for result in _failures_first(summary)
    ]
    gaps = [item for item in summary.unverified if item.removesuffix(": not run") not in summary.not_run]
    gaps += [f"{', '.join(summary.not_run)}: not run"] if summary.not_run else []
    unverified = [tag("p", tag("b", "Unverified")), markup.bullets(gaps)] if gaps else []
    excused = [tag("p", tag("b", "Excused")), markup.bullets(summary.excused)] if summary.excused else []
    verdict = banner(summary.verdict, summary.ok, layer_verdict(summary)[1])
    return join([verdict, markup.table(("check", "status", "finding"), rows), *excused, *unverified])


def _diagnosis(result: Result) -> Html:
    """Each kind of failure starts at the margin, and is set in bold."""
    if markup.is_long(result.message):
        return markup.preformatted(result.message)
    lines = result.message.splitlines(keepends=True)
    return tag("pre", *(line if line.startswith(" ") else tag("b", line) for line in lines))


def brief_html(summary: Summary) -> Html:
    """What a `Report` shows of itself: the verdict, each failure with its evidence, and any measurements."""
    parts = [_overview(summary, linked=False), tag("p", f"Kernels ran on: {summary.device}") if summary.device else ""]
    parts += [markup.folded(table.title, _table(table, titled=False)) for table in summary.exhibits.tables]
    for result in filter(lambda result: not summary.explained_by(result), summary.failures):
        parts += [tag("p", tag("b", _heading(result)), ": ", badge(result.status)), _diagnosis(result)]
        parts += [markup.folded(table.title, _table(table, titled=False)) for table in filter(_judges, result.tables)]
        if result.comparisons:
            parts.append(markup.folded("Cases", _case_table(_worst_by_case(result.comparisons))))
    for result in filter(lambda result: result.informs, summary.results):
        for figure, caption in _drawn(result.plots):
            parts.append(tag("img", src=f"data:image/png;base64,{encoded_png(figure)}", alt=caption))
        parts += map(_table, result.tables)
    return join(parts)


def write_report(log: NotebookOutput, summary: Summary, rerunnable: bool = True) -> None:
    log.contents = False  # the overview links to each section
    log.h1(summary.name)
    log.bundle({"text/html": _overview(summary, linked=True), "text/plain": summary.verdict})
    if summary.description:
        log.out(summary.description)
    versions = ", ".join(f"{name} {version}" for name, version in summary.versions.items())
    known = [("device", summary.device or "CPU; no kernel ran"), ("versions", versions)]  # not after a crash
    log.table([*(known if versions else ()), ("seed", summary.seed)])
    _write_exhibits(log, summary)
    if summary.parts:
        model_sections.write_parts(log, summary)
    for result in _failures_first(summary):
        log.h2(_heading(result), anchor=result.check)
        if result.check in CHECKS and not summary.parts:  # a whole model gets lighter checks
            log.p(CHECKS[result.check].purpose)
        if home := summary.explained_by(result):
            pointer = markup.link(f"#{home.check}", _heading(home))
            page = tag("p", badge(result.status), f": {result.headline}. See ", pointer, ".")
            log.bundle({"text/html": page, "text/plain": str(result)})
        else:
            _write_evidence(log, result)
    if summary.parts:
        model_sections.write_part_details(log, summary)
    if not rerunnable:
        log.p("This notebook shows stored results, and can't be rerun. Those of notebook-harness report can.")
    # Last, so that a notebook that was cut short is never taken for a finished one.
    log.bundle(
        {
            MIME_TYPE: summary.to_json(),
            "text/html": tag("p", tag("small", summary.verdict)),
            "text/plain": summary.verdict,
        }
    )


def _write_exhibits(log: NotebookOutput, summary: Summary) -> None:
    exhibits = summary.exhibits
    if 0 < len(exhibits.diagram) <= _BOXES_DRAWN:
        from notebook_harness.notebook.diagram import diagram

        broken = {result.part.partition(".")[0] for result in summary.failures if result.part}
        caption = "The graph. Outputs have a thick border" + (", and ✗ marks a node that fails" if broken else "")
        log.figure(diagram(exhibits.diagram, broken), f"{caption}.")
    _write_plots(log, exhibits.plots)
    _write_tables(log, exhibits.tables)


def _drawn(plots: Sequence[Plot]) -> Iterator[tuple[Any, str]]:
    """A figure and its caption for each group."""
    groups: dict[str | int, list[Plot]] = {}
    for number, plot in enumerate(plots):
        groups.setdefault(plot.group or number, []).append(plot)
    for first, *others in groups.values():
        from notebook_harness.notebook import figures

        yield figures.panels([first, *others]) if others else figures.lines(first), first.group or first.title


def _write_plots(log: NotebookOutput, plots: Sequence[Plot]) -> None:
    for figure, caption in _drawn(plots):
        log.figure(figure, caption)


def _judges(table: Table) -> bool:
    return "status" in table.columns


def _table(table: Table, titled: bool = True) -> Html:
    """Columns with nothing in them are left out."""
    statuses = set(Status)
    kept = [n for n in range(len(table.columns)) if any(row[n : n + 1] not in ((), ("",)) for row in table.rows)]
    rows = [
        [
            badge(Status(c)) if table.columns[n] == "status" and c in statuses else c
            for n, c in enumerate(row)
            if n in kept
        ]
        for row in table.rows
    ]
    return markup.table([table.columns[n] for n in kept], rows, table.title * titled)


def _write_tables(log: NotebookOutput, tables: Iterable[Table]) -> None:
    for table in tables:
        is_long = len(table.rows) > _ROWS_SHOWN and not _judges(table)
        page = (
            markup.folded(f"{table.title} ({len(table.rows)} rows)", _table(table, False)) if is_long else _table(table)
        )
        lines = [table.title, *("\t".join(row) for row in (table.columns, *table.rows))]
        log.bundle({"text/html": page, "text/plain": "\n".join(lines)})


def _write_evidence(log: NotebookOutput, result: Result) -> None:
    detailed = "\n" in result.message
    status = tag("p", badge_of(result), "" if detailed else f": {result.message}")
    log.bundle(
        {
            "text/html": join([status, _diagnosis(result) if detailed else ""]),
            "text/plain": str(result),
        }
    )
    if result.notes:
        log.bundle({"text/html": markup.bullets(result.notes), "text/plain": "\n".join(result.notes)})
    _write_tables(log, filter(_judges, result.tables))
    failing: dict[str, Finding] = {}
    for finding in filter(lambda finding: finding.case, result.findings):
        failing.setdefault(finding.case, finding)
    if failing:
        _write_failing_cases(log, sorted(failing.values(), key=lambda finding: finding.size))
    _write_figures(log, result)
    _write_tables(log, (table for table in result.tables if not _judges(table)))
    for listing in result.listings:
        log.bundle({"text/html": markup.folded(listing.title, marked_source(listing)), "text/plain": listing.title})
    if result.comparisons:
        _write_cases(log, result)


def marked_source(listing: Listing) -> Html:
    lines = []
    for number, line in enumerate(listing.text.split("\n"), 1):
        marked = number in listing.marks
        text = f"{'▶' if marked else ' '}{number:4}  {line}\n"
        lines.append(tag("b", text, style=f"color: {RED}") if marked else text)
    return tag("pre", *lines)


def _spoken_case(case: str) -> str:
    return case.replace(",", " ").replace(":", ": ")


def _write_failing_cases(log: NotebookOutput, findings: Sequence[Finding]) -> None:
    rows = [(_spoken_case(f.case), badge(Status.XFAILED if f.known else f.status), f.headline) for f in findings]
    columns, rest = ("case", "status", "finding"), rows[_CASES_SHOWN:]
    more = markup.folded(f"{len(rest)} more", markup.table(columns, rest)) if rest else ""
    page = join([markup.table(columns, rows[:_CASES_SHOWN], "Failing cases, the smallest first"), more])
    log.bundle({"text/html": page, "text/plain": f"{len(rows)} failing cases"})


def _write_figures(log: NotebookOutput, result: Result) -> None:
    cases = _worst_by_case(result.comparisons)
    # Where two runs of the layer are compared, the margins of a pass say little.
    telling = result.status != Status.PASSED or result.check in ("reference", "differential")
    inexact = telling and any(comparison.ratio for _, comparison in cases)
    _write_plots(log, result.plots)
    if not (inexact or result.agreements):
        return
    from notebook_harness.notebook import figures

    if inexact:
        caption = "Each case's worst element. The numbers are those of the table below."
        log.figure(figures.error_by_case({number: comparison.ratio for number, comparison in cases}), caption)
    if result.agreements:
        log.figure(
            figures.agreement(result.agreements), "Single elements of each gradient. Right ones lie on the dashed line."
        )
    if result.error_map and (result.status != Status.PASSED or result.check == "reference"):
        log.figure(
            figures.error_map(result.error_map),
            f"Where the errors lie in {result.error_map.title}. Red is past the allowed error.",
        )


def _worst_by_case(comparisons: Sequence[Comparison]) -> list[tuple[int, Comparison]]:
    """Numbered in the order of the sweep, and sorted with the worst first."""
    worst: dict[str, Comparison] = {}
    for comparison in comparisons:
        if comparison.case not in worst or comparison.ratio > worst[comparison.case].ratio:
            worst[comparison.case] = comparison
    return sorted(enumerate(worst.values(), 1), key=lambda numbered: -numbered[1].ratio)


def _case_table(cases: Sequence[tuple[int, Comparison]], caption: str = "") -> Html:
    rows = []
    for number, comparison in cases:
        worst, sensitivity = comparison.stats.worst, comparison.sensitivity
        verdict = (
            "too weak"
            if comparison.ok and comparison.is_blind
            else badge(Status.PASSED if comparison.ok else Status.FAILED)
        )
        caught = "–" if sensitivity is None else f"{sensitivity:.0e}" if sensitivity else "any change"
        # With no figure for one element, the bound was never measured, and a miss could have widened it.
        caught = f"≥ {caught}" if sensitivity and comparison.element_sensitivity is None else caught
        figures = (f"{value:.2g}" for value in (worst.error, worst.allowed, worst.ratio)) if worst else "–––"
        rows.append((number, _spoken_case(comparison.case), verdict, comparison.subject, *figures, caught))
    return markup.table(_CASE_COLUMNS, rows, caption)


def _write_cases(log: NotebookOutput, result: Result) -> None:
    cases = _worst_by_case(result.comparisons)
    if not any(comparison.ratio for _, comparison in cases):
        page = markup.folded(f"{len(cases)} cases agree exactly", _case_table(cases))
    elif result.status == Status.PASSED:
        title = f"{len(cases)} cases; the worst uses {cases[0][1].ratio:.0%} of the allowed error"
        page = markup.folded(title, join([_case_table(cases), _statistics(result.stats)]))
    else:
        rest = cases[_CASES_SHOWN:]
        more = markup.folded(f"{len(rest)} more cases", _case_table(rest)) if rest else ""
        page = join(
            [_case_table(cases[:_CASES_SHOWN], "Comparisons, the worst first"), more, _statistics(result.stats)]
        )
    log.bundle({"text/html": page, "text/plain": f"{len(cases)} cases"})


def _statistics(stats: ErrorStats) -> Html:
    measures = {"absolute": stats.absolute, "relative": stats.relative, "ulp": stats.ulp}
    rows = [
        (name, f"{m.count:,}", f"{m.mean:.2g}", f"{m.spread:.2g}", f"{m.maximum:.2g}") for name, m in measures.items()
    ]
    return markup.folded(
        "Error statistics over all cases", markup.table(("error", "count", "mean", "spread", "maximum"), rows)
    )
