"""A few of the faults that benchmarks/mutants.py draws by the thousand."""

import itertools

from tests.faults import mutants


def test_a_fault_ten_times_the_stated_sensitivity_is_caught():
    judged = ((mutant, mutant.status()) for mutant in filter(None, map(mutants.draw, itertools.count(5000))))
    # A fault that only touches small elements may move none of them by as much as the stated figure.
    large = ((mutant, status) for mutant, status in judged if mutant.largest > mutant.size / 10)
    assert [mutant for mutant, status in itertools.islice(large, 30) if status != "failed"] == []
