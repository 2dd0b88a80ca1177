"""The `compile` check's entry in the list of checks. It loads torch only when it runs."""

import sys

from notebook_harness.core.result import Result
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation


def check_compile(validation: Validation) -> Result:
    """Under torch.compile, outputs and gradients are what eager's are, or float64's, within the derived tolerance."""
    if "torch" in sys.modules:
        from notebook_harness.adapters.torch import compiling

        if compiling.can_compile(validation.spec.subject):
            return compiling.examine(validation)
    return ResultBuilder(validation, "compile").skip("only torch modules and nh.from_torch functions can be compiled")
