"""Small projects for the commands to run on."""

from pathlib import Path

from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.runs.reports import execution
from notebook_harness.runs.request import Request

PREAMBLE = """import numpy as np, notebook_harness as nh
def doubling(name, layer=lambda x: x + x):
    return nh.Spec(layer, [(3,)], reference=lambda x: 2 * x, checks=["reference"], name=name, case="float32,normal")
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_specs(file, **factors):
    """A spec of each name, which is right if its factor is 2."""
    listed = ", ".join(f"doubling({name!r}, lambda x: {factor} * x)" for name, factor in factors.items())
    write(file, f"{PREAMBLE}specs = [{listed}]")


def without_a_kernel(jobs, count):
    for job in jobs:
        if job.broken:
            yield job, execution.crashed(job, job.broken)
            continue
        summary, log = Request(**job.parameters).validate().summary, NotebookOutput(display=False)
        log.h1(summary.name)
        yield job, execution.Outcome(summary, execution._files(job, summary, log.to_notebook()))
