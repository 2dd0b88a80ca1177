"""The `compile` check's entry in the list of checks. It loads torch only when it runs."""

import sys

from notebook_harness.checks.evidence import Evidence
from notebook_harness.checks.trial import Trial
from notebook_harness.core.result import Result


def check_compile(trial: Trial) -> Result:
    """Under torch.compile, outputs and gradients are at most twice as far from float64 as eager's, or three times in
    half precision."""
    if "torch" in sys.modules:
        from notebook_harness.adapters import torch_compile

        if torch_compile.can_compile(trial.spec.subject):
            return torch_compile.examine(trial)
    return Evidence(trial, "compile").skip("only torch modules and nh.from_torch functions can be compiled")
