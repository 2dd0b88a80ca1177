import re

import pytest

import notebook_harness as nh
from tests.faults import all_planted

each_fault = pytest.mark.parametrize("fault", all_planted(), ids=lambda fault: fault.name)


@each_fault
def test_the_fault_fails_its_check_with_a_useful_message(fault):
    result = nh.validate(fault.build(True), checks=[fault.check])[fault.check]
    assert result.status == "failed", result.message
    assert re.search(fault.says, result.message), result.message
    smallest = min(result.findings, key=lambda finding: finding.size)
    if fault.check != "pairs":
        again = nh.validate(fault.build(True), checks=[fault.check], case=smallest.case)
        assert again[fault.check].status == "failed", "the failing case must fail on its own"


@each_fault
def test_the_clean_twin_is_ok(fault):
    report = nh.validate(fault.build(False))
    assert report.ok, report
    assert report[fault.check].status == "passed"
