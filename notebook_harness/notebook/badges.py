"""Statuses and verdicts in colour."""

from notebook_harness.core.result import Result, Status
from notebook_harness.core.summary import Summary
from notebook_harness.notebook.markup import Html, tag

GREEN, RED, AMBER, GREY, BLUE = "#2e7d32", "#c62828", "#b26a00", "#757575", "#0b5cad"
_COLOURS = {Status.PASSED: GREEN, Status.SKIPPED: GREY, Status.XFAILED: AMBER, Status.INCOMPLETE: AMBER}


def badge(status: Status) -> Html:
    return tag("b", status, style=f"color: {_COLOURS.get(status, RED)}")


def badge_of(result: Result) -> Html:
    """A check that only informs has judged nothing, so it gets no green."""
    measured = result.informs and result.status == Status.PASSED
    return tag("b", "measured", style=f"color: {BLUE}") if measured else badge(result.status)


def layer_verdict(summary: Summary) -> tuple[str, str]:
    """A word and its colour."""
    return ("NOT OK", RED) if not summary.ok else ("not verified", BLUE) if summary.only_measured else ("ok", GREEN)


def banner(text: str, ok: bool, colour: str = "") -> Html:
    colour = colour or (GREEN if ok else RED)
    return tag(
        "p",
        tag("b", text),
        style=f"color: {colour}; font-size: 1.25em; border-left: 6px solid {colour}; padding: 6px 12px",
    )
