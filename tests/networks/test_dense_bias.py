import torch

import notebook_harness as nh


def test_dense_is_a_reference_for_a_default_linear():
    report = nh.validate(torch.nn.Linear(5, 3), [("batch", 5)], reference=nh.layers.Dense())
    assert report.ok, report
    assert "formula: no independent reference" not in report.unverified
