"""The tuning report: the verdict, the Pareto front, each parameter's effect, and why configurations were rejected."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from notebook_harness.core.summary import Summary
from notebook_harness.judging.messages import counted
from notebook_harness.notebook import badges, markup
from notebook_harness.notebook.badges import AMBER, GREEN, RED, coloured
from notebook_harness.notebook.markup import Html, join, tag
from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.notebook.scrubbing import Scrubber
from notebook_harness.notebook.sections import brief_html, write_record, write_report
from notebook_harness.tuning.measurement import Verdict
from notebook_harness.tuning.results import BYTES, FLOPS, Row, Search
from notebook_harness.tuning.rules import spell
from notebook_harness.tuning.spec import ERROR
from notebook_harness.validation.report import Report

OVER_BUDGET, VALIDATION_PAGE = "over budget", "validation.html"
_ROWS_SHOWN, _ROWS_LISTED, _KINDS_SHOWN, _PANELS = 8, 2000, 20, 5


def overview(search: Search) -> Html:
    return join(
        [
            badges.banner(search.verdict, GREEN if search.chosen else RED, [search.device], [search.date]),
            badges.limits(search.report.limits if search.report else ()),
            tag("p", f"{search.choice} {search.rejections}".strip()),
            markup.titled_list("Unverified", search.unverified),
        ]
    )


def write_tuning(search: Search, display: bool | None = None, attaching: bool = True) -> NotebookOutput:
    """With no paths. If `attaching`, the chosen configuration's validation gets a page of its own."""
    scrubbed = Scrubber().record
    search = replace(scrubbed(search), report=Report(scrubbed(search.report.summary)) if search.report else None)
    log = NotebookOutput(title=search.name, display=display)
    log.contents = False
    with log.gathering():
        _write_sections(log, search, attaching)
        write_record(log, search.summary(), search.verdict)
    return log


def _write_sections(log: NotebookOutput, search: Search, attaching: bool) -> None:
    log.h1(f"Tuning {search.name}")
    log.html(overview(search), str(search))
    versions = ", ".join(f"{name} {version}" for name, version in search.versions.items())
    log.table([("searched", search.coverage), ("versions", versions)])
    if search.candidates:
        log.h2("Right and within budget" if search.limits else "Right configurations")
        order = "The fastest first" if search.on_gpu else "The fewest bytes moved first, which need not be the fastest"
        _write_rows(log, search, search.candidates, order)
    if search.right:
        _write_front(log, search)
        _write_effects(log, search)
    _write_rejections(log, search)
    if search.report:
        _write_validation(log, search, search.report.summary, attaching)
    log.h2("Every configuration")
    listed = search.rows[:_ROWS_LISTED]
    title = (
        f"{len(listed):,} configurations"
        if len(listed) == len(search.rows)
        else f"The first {len(listed):,} of {len(search.rows):,}"
    )
    log.html(markup.folded(title, _table(search, listed)), title)


def _badge(status: Verdict) -> Html:
    return coloured(status, {Verdict.OK: GREEN, Verdict.INCOMPLETE: AMBER}.get(status, RED))


def _status(search: Search, row: Row) -> Html:
    is_over = row.status == Verdict.OK and not row.fits(search.limits)
    return coloured(OVER_BUDGET, AMBER) if is_over else _badge(row.status)


def _number(value: float, column: str) -> str:
    return "–" if math.isnan(value) else f"{value:,.0f}" if column in (BYTES, FLOPS) else f"{value:.3g}"


def _table(search: Search, rows: Sequence[Row], caption: str = "", first: int = 1) -> Html:
    """Columns in which nothing was measured are left out."""
    columns = [column for column in search.columns if any(not math.isnan(row.value(column)) for row in search.rows)]
    cells = [
        (
            number,
            _status(search, row),
            *row.configuration.values(),
            *(_number(row.value(column), column) for column in columns),
        )
        for number, row in enumerate(rows, first)
    ]
    return markup.table(("#", "status", *search.parameters, *map(search.label, columns)), cells, caption)


def _write_rows(log: NotebookOutput, search: Search, rows: Sequence[Row], caption: str) -> None:
    rest = rows[_ROWS_SHOWN:_ROWS_LISTED]
    title = f"{len(rest):,} more" + (f", of {len(rows) - _ROWS_SHOWN:,}" if len(rows) > _ROWS_LISTED else "")
    more = markup.folded(title, _table(search, rest, first=_ROWS_SHOWN + 1)) if rest else ""
    log.html(join([_table(search, rows[:_ROWS_SHOWN], caption), more]), f"{len(rows)} configurations")


def _write_front(log: NotebookOutput, search: Search) -> None:
    from notebook_harness.tuning import figures

    log.h2(f"Error against {'time' if search.on_gpu else 'bytes moved'}")
    if not figures.plottable(search):
        log.p(f"No right configuration has both a cost and a finite {search.metric}, so there is nothing to plot.")
        return
    caption = "Each right configuration. None has both less error and a lower cost than one on the front."
    log.plot(figures.pareto(search), caption)
    _write_rows(log, search, search.front, "The Pareto front")


def _write_effects(log: NotebookOutput, search: Search) -> None:
    from notebook_harness.tuning import figures

    varied = [name for name in search.parameters if len({row.configuration[name] for row in search.rows}) > 1]
    if not varied:
        return
    log.h2("Each parameter's effect")
    for start in range(0, len(varied) if figures.plottable(search) else 0, _PANELS):
        caption = "Each right configuration, by one parameter's value. Crosses are over budget, and bars mark medians."
        log.plot(figures.effects(search, varied[start : start + _PANELS]), caption)
    table = []
    for name in varied:
        groups: dict[object, list[Row]] = {value: [] for value in search.parameters[name]}
        for row in search.rows:
            groups[row.configuration[name]].append(row)
        for value, rows in groups.items():
            right = [row for row in rows if row.status == Verdict.OK]
            medians = (_number(_median(right, column), column) for column in (search.cost, ERROR))
            fitting = sum(row.fits(search.limits) for row in rows)
            table += [(name, value, len(rows), len(right), fitting, *medians)] if rows else []
    medians = (f"median {search.label(column)}" for column in (search.cost, ERROR))
    log.table(table, ("parameter", "value", "tried", "right", "within budget", *medians))


def _median(rows: list[Row], column: str) -> float:
    values = [row.value(column) for row in rows]
    return math.nan if not values or any(map(math.isnan, values)) else statistics.median(values)


def _write_rejections(log: NotebookOutput, search: Search) -> None:
    kinds: dict[tuple[Verdict, str], list[Row]] = {}
    for row in search.rows:
        if row.status != Verdict.OK:
            kinds.setdefault((row.status, row.measurement.kind), []).append(row)
    over = [row for row in search.right if not row.fits(search.limits)]
    if not kinds and not over:
        return
    log.h2("Why configurations were rejected")
    for same in sorted(kinds.values(), key=len, reverse=True)[:_KINDS_SHOWN]:
        first, where = same[0], f": {_in_common(search, same)}."
        example = f" With {spell(first.configuration)}:" if len(same) > 1 else ""
        shown = join([tag("p", _badge(first.status), where, example), markup.preformatted(first.measurement.reason)])
        log.html(shown, f"{first.status}{where}\n{first.measurement.reason}")
    if len(kinds) > _KINDS_SHOWN:
        log.p(f"… and {len(kinds) - _KINDS_SHOWN} more kinds. The results' reason column has them all.")
    if over:
        doomed = " or ".join(_always(search, search.right, over))
        text = f": {counted(len(over), 'right configuration')} outside {search.budget}"
        text += f", including all with {doomed}" if doomed else ""
        log.html(tag("p", coloured(OVER_BUDGET, AMBER), f"{text}."), f"over budget{text}")


def _write_validation(log: NotebookOutput, search: Search, summary: Summary, attaching: bool) -> None:
    log.h2("Full validation")
    log.p(f"Of {spell(search.chosen.configuration)}." if search.chosen else "Of the first candidate, which failed.")
    log.html(brief_html(summary), summary.verdict)
    if attaching:
        write_report(whole := NotebookOutput(title=summary.name, display=False), summary, rerunnable=False)
        log.attach_page(whole, VALIDATION_PAGE, "The whole validation report")


def _always(search: Search, among: list[Row], hit: list[Row]) -> list[str]:
    """The settings that are found only in `hit`."""
    inside = set(map(id, hit))
    spared = {item for row in among if id(row) not in inside for item in row.configuration.items()}
    seen = {item for row in hit for item in row.configuration.items()}
    settings = [(name, value) for name, values in search.parameters.items() for value in values]
    return [f"{name}={value}" for name, value in settings if spared and (name, value) in seen - spared]


def _in_common(search: Search, rows: list[Row]) -> str:
    """What sets these configurations apart from the others that were tried."""
    if len(rows) == 1:
        return spell(rows[0].configuration)
    clauses = []
    for name, values in search.parameters.items():
        own, tried = ({row.configuration[name] for row in listed} for listed in (rows, search.rows))
        if own != tried:
            clauses.append(f"{name}={' or '.join(str(value) for value in values if value in own)}")
    return f"{len(rows)} configurations" + (f", all with {' and '.join(clauses)}" if clauses else "")
