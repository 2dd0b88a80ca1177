"""Takes a part's known difference out of the blocks that hold it, so that it hides no fault of theirs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from notebook_harness.adapters.torch.modules import duplicate
from notebook_harness.adapters.torch.recording import Call
from notebook_harness.adapters.torch.tensors import tensors_by_path
from notebook_harness.core import nests

#: What to add to each output of a call, by its number.
Gaps = Mapping[int, np.ndarray]


class KnownDifferences:
    def __init__(self) -> None:
        self._gaps: dict[Call, Gaps | None] = {}

    def add(self, call: Call, gaps: Gaps | None) -> None:
        """None for a difference that no sum makes up for, such as one in shape."""
        self._gaps[call] = gaps

    def covers(self, block: Call) -> bool:
        """Whether it holds known differences, and all of them can be taken out."""
        found = [self._gaps[call] for call in list(block.family())[1:] if call in self._gaps]
        return bool(found) and None not in found

    def taken_out(self, model: torch.nn.Module, block: Call) -> torch.nn.Module:
        """The block's module, or a copy whose parts give what the other side's would for their recorded inputs."""
        if not self.covers(block):
            return model.get_submodule(block.path)
        module, by_path = model.get_submodule(block.path), defaultdict[str, list[Gaps]](list)
        for call in list(block.family())[1:]:
            by_path[call.path].append(self._gaps.get(call) or {})
        # A block may call a module that it doesn't hold, or holds under another name.
        names = {id(part): name for name, part in module.named_modules()}
        twin = duplicate(module, {})
        for path, gaps in by_path.items():
            if any(gaps) and (name := names.get(id(model.get_submodule(path)))):
                twin.get_submodule(name).register_forward_hook(_adding(gaps))
        return twin


def _adding(gaps: list[Gaps]) -> Callable[[torch.nn.Module, Any, Any], Any]:
    """A hook for a module that each call of its block calls once for each of `gaps`."""
    turns = itertools.cycle(gaps)

    def hook(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        outputs = [y for _, y in tensors_by_path(output)]
        mended = {
            id(y): (y.double() + torch.as_tensor(gap, device=y.device)).to(y.dtype)
            for number, gap in next(turns).items()
            if (y := outputs[number]).shape == gap.shape
        }
        for x in inputs if getattr(module, "inplace", False) else ():  # its caller may go on with the input
            x.copy_(mended.get(id(x), x))
        return nests.mapped(output, lambda item: mended.get(id(item), item), torch.is_tensor)

    return hook
