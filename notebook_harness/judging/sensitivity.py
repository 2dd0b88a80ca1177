"""How small a fault a pass would have caught, in words that hold for every case and element that they are said of."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from notebook_harness.core.case import Case
from notebook_harness.core.result import Comparison
from notebook_harness.judging.messages import counted

#: A fault must outweigh the allowed error, and a rounding error as large that happens to oppose it.
_MARGIN = 2
#: A case whose figure is this many times the median's is ill-conditioned, and the statement leaves it out.
_OUTLIER = 16


def stated_sensitivity(comparisons: Sequence[Comparison], cases: Sequence[Case]) -> str:
    """The end of a pass's message; empty for exact comparisons. Extreme values are there to provoke, not to measure."""
    measured: dict[str, list[Comparison]] = defaultdict(list)
    for comparison in comparisons:
        if comparison.sensitivity and comparison.element_sensitivity is not None:
            measured[comparison.case].append(comparison)
    normal = [case for case in cases if case.values == "normal" and case.id in measured]
    chosen = normal or [case for case in cases if case.values == "example" and case.id in measured]
    figures, covered = {}, 0
    for dtype in dict.fromkeys(case.dtype for case in chosen):
        whole = {case.id: max(c.sensitivity or 0 for c in measured[case.id]) for case in chosen if case.dtype == dtype}
        usual = [name for name, figure in whole.items() if figure <= _OUTLIER * statistics.median_low(whole.values())]
        single = max(c.element_sensitivity or 0 for name in usual for c in measured[name])
        if (figure := _rounded_up(max(whole[name] for name in usual))) < 1:
            figures[dtype], covered = (figure, _rounded_up(single)), covered + len(usual)
    if not figures:
        return ""
    clauses: list[str] = []
    for dtype, (figure, single) in figures.items():
        clause = f"of {figure:.0e}" + ("" if clauses else " would show") + (f" in {dtype}" if len(figures) > 1 else "")
        clauses.append(clause + (f" ({single:.0e} in one element)" if single < 1 else ""))
    count = counted(len(chosen), "standard-normal case") if normal else "the example"
    return (
        f"; a relative fault {' and '.join(clauses)}, on {count if covered == len(chosen) else f'{covered} of {count}'}"
    )


def _rounded_up(figure: float) -> float:
    """With the margin, to one digit."""
    if not 0 < (figure := _MARGIN * figure) < 1:
        return figure
    unit = 10.0 ** math.floor(math.log10(figure))
    return math.ceil(figure / unit) * unit
