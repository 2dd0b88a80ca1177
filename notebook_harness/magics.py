"""`%load_ext notebook_harness`: the `%%cuda` and `%validate` magics."""

import inspect
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.compile.nvrtc import CompileError
from notebook_harness.cuda.compile.signature import declared_kernels
from notebook_harness.cuda.kernel import Kernel
from notebook_harness.errors import UsageError
from notebook_harness.runs import targets
from notebook_harness.runs.request import Request
from notebook_harness.validation.models.spec import ModelSpec
from notebook_harness.validation.models.validate import validate_model
from notebook_harness.validation.report import Report
from notebook_harness.validation.validate import validate

_FILE_TARGET = re.compile(r"[^(),]+\.(py|onnx)(:.*)?|[\w.]+:[^(),]+")
_INSTANCE = re.compile(r"([A-Za-z_]\w*)=(.+)")


@magics_class
class HarnessMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._kernels: dict[str, Kernel] = {}

    @cell_magic
    def cuda(self, line: str, cell: str) -> None:
        """Turns each `__global__` function of the cell into an `nh.Kernel` of the same name.

        The first line takes compiler options, and names for template instances:

            %%cuda -DTILE=16 -Iinclude scale32=scale<float>
        """
        with _without_traceback():
            options, instances = _parse(line)
            text = f"\n{cell}"  # %%cuda is the cell's line 1
            named = {name.partition("<")[0].split("::")[-1] for name in instances.values()}
            wanted = {name: name for name in declared_kernels(text) if name not in named} | instances
            if not wanted:
                raise UsageError("this cell has no kernel. Write one as: __global__ void name(float* y) { ... }")
            # All are bound before any is compiled, or after an error the last version would go on being validated.
            kernels = [self._bind(v, Kernel.from_source(text, name, options=options)) for v, name in wanted.items()]
            for variable, kernel in zip(wanted, kernels, strict=True):
                try:
                    kernel.compile()
                except CompileError as error:
                    if "doesn't name one kernel" not in str(error):
                        raise
                    raise CompileError(f'{error}\nHere, write: %%cuda {variable}="{variable}<float>"') from None
        print(f"Compiled {', '.join(wanted)}")

    def _bind(self, variable: str, kernel: Kernel) -> Kernel:
        """The object from the cell's last run is updated, so that layers that hold it launch the new code."""
        kept = self._kernels.setdefault(variable, kernel)
        kept.__dict__ = kernel.__dict__
        self.shell.user_ns[variable] = kept
        return kept

    @no_var_expand
    @needs_local_scope
    @line_magic
    def validate(self, line: str, local_ns: dict[str, Any] | None = None) -> Report | list[Report]:
        """Takes what `nh.validate` takes, or a target as the command line does, and gives the report.

        %validate spec
        %validate softmax, [("batch", "n")], reference=reference, checks=["gpu"]
        %validate my_layers.py:softmax
        """
        line, names = line.strip(), {**self.shell.user_ns, **(local_ns or {})}
        with _without_traceback():
            if not line:
                raise UsageError('%validate needs a spec, a target, or a layer and its inputs: f, [("batch", 64)]')
            if _FILE_TARGET.fullmatch(line) or (line.isidentifier() and line not in names):
                reports = [Request(found.text).validate(found.spec, informing=False) for found in targets.resolve(line)]
            else:
                arguments, options = eval(f"(lambda *a, **k: (a, k))({line}\n)", names)
                several = bool(arguments) and isinstance(arguments[0], list | tuple)
                firsts = arguments[0] if several else arguments[:1]
                for first in firsts:
                    self._warn_if_redefined(first)
                reports = [_validate(first, *arguments[1:], **options) for first in firsts]
        return reports[0] if len(reports) == 1 else _Reports(reports)

    def _warn_if_redefined(self, spec: object) -> None:
        if not isinstance(spec, Spec):
            return
        held = [spec.layer, type(spec.layer), spec.reference, *getattr(spec.layer, "__dict__", {}).values()]
        for old in held:
            if (inspect.isfunction(old) or inspect.isclass(old)) and old.__module__ == "__main__":
                name = old.__qualname__
                if getattr(new := self.shell.user_ns.get(name), "__qualname__", "") == name and new is not old:
                    print(f"This spec holds an earlier {name}: run the cell that makes it again.", file=sys.stderr)


class _Reports(list[Report]):
    def _ipython_display_(self) -> None:
        display(*self)


def _validate(first: Any, *arguments: Any, **options: Any) -> Report:
    return (validate_model if isinstance(first, ModelSpec) else validate)(first, *arguments, **options)


def _parse(line: str) -> tuple[list[str], dict[str, str]]:
    """The compiler's options, and the kernel that each variable is to hold."""
    options: list[str] = []
    instances = {}
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"the %%cuda line can't be read: {error}") from None
    for word in words:
        if options and options[-1] in ("-D", "-I"):
            options[-1] += word
        elif word.startswith("-"):
            options.append(word)
        elif instance := _INSTANCE.fullmatch(word):
            instances[instance[1]] = instance[2]
        else:
            raise UsageError(f"%%cuda takes options such as -DN=4, and names such as f32=scale<float>; got {word!r}")
    return options, instances


@contextmanager
def _without_traceback() -> Iterator[None]:
    """The message of these errors says it all, and our frames would bury it."""
    try:
        yield
    except (CompileError, UsageError) as error:
        lines = f"{type(error).__name__}: {error}".splitlines()
        vars(error)["_render_traceback_"] = lambda: lines
        raise


def load_ipython_extension(shell: Any) -> None:
    shell.register_magics(HarnessMagics)
