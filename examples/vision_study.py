"""Does torch.compile pay for vision models? Eager against compiled, as one notebook of tables and plots.

    python examples/vision_study.py --out reports/vision.ipynb

It needs transformers, whose models are built with random weights, and a C++ compiler. Nothing is downloaded.
"""

import argparse
import copy
import itertools
import os
import platform
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure

import notebook_harness as nh
from notebook_harness.adapters.torch import compile_timing
from notebook_harness.adapters.torch.compile_timing import Race, Setting

PHASES = ("inference", "training")
CLASSES = 1000


def config(name: str, size: int) -> transformers.PretrainedConfig:
    if name == "resnet-50":
        return transformers.ResNetConfig(num_labels=CLASSES)
    if name == "vit-small":
        widths = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
        return transformers.ViTConfig(num_labels=CLASSES, image_size=size, **widths)
    return transformers.ConvNextConfig(num_labels=CLASSES, hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2])


MODELS = ("resnet-50", "vit-small", "convnext-atto")


@dataclass(frozen=True)
class Row:
    model: str
    phase: str
    setting: Setting
    batch: int
    race: Race
    breaks: int
    #: Of the logits against float64, as relative rms: eager's, then the compiled model's.
    errors: tuple[float, ...]


def cpu_seconds() -> float:
    """The compiler's processes count too."""
    others = os.times()
    return time.process_time() + others.children_user + others.children_system


def measure(name: str, phase: str, setting: Setting, batch: int, options: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    training, clock = phase == "training", cpu_seconds if options.cpu_time else time.perf_counter
    model = transformers.AutoModelForImageClassification.from_config(config(name, options.size))
    model = model.train(training).to(options.device)
    images = torch.randn(batch, 3, options.size, options.size, device=options.device)
    labels = torch.randint(CLASSES, (batch,), device=options.device)

    def step(form: torch.nn.Module) -> torch.Tensor:
        with torch.set_grad_enabled(training):
            logits = form(images).logits
            if training:
                model.zero_grad()
                torch.nn.functional.cross_entropy(logits, labels).backward()
        return logits.detach()

    with torch.no_grad():
        exact = copy.deepcopy(model).double()(images.double()).logits
    with compile_timing.fresh_compiler():
        compiled = setting.compile(model)
        first_call = compile_timing.timed(lambda: step(compiled), clock)
        race = compile_timing.race(lambda: step(model), lambda: step(compiled), first_call, options.rounds, clock)
        errors = tuple(float((step(form) - exact).norm() / exact.norm()) for form in (model, compiled))
        return Row(name, phase, setting, batch, race, len(compile_timing.graph_breaks()), errors)


def plot(rows: list[Row]) -> Figure:
    figure = Figure((9, 3.2), layout="constrained")
    gain, cost = figure.subplots(1, 2)
    for (name, setting), group in itertools.groupby(rows, lambda row: (row.model, row.setting)):
        line = list(group)
        batches = [row.batch for row in line]
        low, median, high = torch.tensor([row.race.speed_up for row in line]).T.numpy()
        gain.errorbar(batches, median, [median - low, high - median], marker="o", capsize=3, label=f"{name}, {setting}")
        cost.plot(batches, [row.race.compile_seconds for row in line], marker="o")
    gain.axhline(1, color="grey", linestyle="--", linewidth=1)
    ticks = sorted({row.batch for row in rows})
    gain.set(xlabel="batch size", ylabel="speed-up over eager", xticks=ticks)
    cost.set(xlabel="batch size", ylabel="compile time (s)", xticks=ticks, ylim=(0, None))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def write(rows: list[Row], options: argparse.Namespace) -> None:
    log = nh.NotebookOutput(title="Vision study", display=False)
    log.contents = False
    log.h1("Eager against torch.compile")
    gpu = torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else ""
    log.p(
        f"float32 images of {options.size} × {options.size} on {gpu or f'{platform.machine()} CPU'}, with "
        f"{torch.get_num_threads()} thread(s) and torch {torch.__version__}. The two sides take turns for "
        f"{options.rounds} rounds, by {'CPU' if options.cpu_time else 'wall-clock'} time. A training step is forward, "
        "loss and backward. Each row is compiled for its own batch size, and may reuse kernels from the rows before."
    )
    for phase in PHASES:
        if chosen := [row for row in rows if row.phase == phase]:
            log.h2(phase.capitalize())
            keys = ("model", "backend", "batch")
            log.table([(r.model, r.setting, r.batch, *r.race.cells) for r in chosen], (*keys, *Race.COLUMNS))
            log.figure(plot(chosen), "Bars span the quartiles of the rounds.")
            log.table(
                [(r.model, r.setting, r.batch, r.breaks, *(f"{error:.1e}" for error in r.errors)) for r in chosen],
                (*keys, "graph breaks", "eager error", "compiled error"),
                "Errors of the logits against float64, as relative rms",
            )
    for suffix in (".ipynb", ".html"):
        log.save(options.out.with_suffix(suffix))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--backends", nargs="+", default=["inductor"])
    parser.add_argument("--modes", nargs="+", default=["default"])
    parser.add_argument("--size", type=int, default=224, help="the images' height and width")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a machine that is busy")
    parser.add_argument("--out", type=Path, default=Path("reports/vision.ipynb"))
    options = parser.parse_args()
    if options.rounds < 2 or min(options.batches) < 1:
        parser.error("a spread needs at least 2 rounds, and a batch at least 1 image")
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # what an earlier run left would hide the compile time
        try:
            settings = compile_timing.settings(options.backends, options.modes)
            for plan in itertools.product(options.phases, options.models, settings, options.batches):
                phase, name, setting, batch = plan
                rows.append(measure(name, phase, setting, batch, options))
                print(*plan, *rows[-1].race.cells, sep=" | ", flush=True)
                write(rows, options)  # so that a run which is stopped keeps what it measured
        except (nh.UsageError, nh.IncompleteError) as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
