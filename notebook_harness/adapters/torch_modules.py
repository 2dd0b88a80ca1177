"""What can be read from a `torch.nn.Module`, and how to copy one quickly."""

import copy
import functools
import traceback
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from notebook_harness.cuda.kernel import Kernel

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(functools.__file__))
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
_TRANSFORMERS = (
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)


def duplicate(module: nn.Module, replacements: Mapping[int, torch.Tensor]) -> nn.Module:
    """A deep copy, with new values for some tensors, by their ids. What can't be copied, such as a lock, is shared."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        for value in (*vars(part).values(), *part._parameters.values(), *part._buffers.values()):
            if id(value) in memo:
                continue
            if type(value) in (dict, OrderedDict, set) and not value:  # a dozen of these hold each module's hooks
                memo[id(value)] = type(value)()
            elif isinstance(value, Kernel):
                memo[id(value)] = value
            elif isinstance(value, torch.Tensor):
                memo[id(value)] = _copied_tensor(value, replacements.get(id(value)))
    try:
        return copy.deepcopy(module, dict(memo))
    except Exception:
        attributes = [value for part in module.modules() for value in vars(part).values()]
        held = [
            v for v in attributes if not (isinstance(v, dict) and any(isinstance(i, nn.Module) for i in v.values()))
        ]
        return copy.deepcopy(module, memo | {id(value): value for value in held if not _can_copy(value, memo)})


def _can_copy(value: object, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return False
    return True


def like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy of `values` on the device of `tensor`, and with its strides."""
    if values.shape != tensor.shape or tensor.layout != torch.strided:
        return values.to(tensor.device, copy=True)
    return torch.empty_like(tensor, dtype=values.dtype).copy_(values)


def _copied_tensor(tensor: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
    data = tensor.detach().clone() if values is None else like(tensor, values)
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        twin = copy.deepcopy(tensor)
        twin.data = data
        return twin
    twin = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    vars(twin).update(vars(tensor))
    return twin


def pin_epsilons(module: nn.Module, dtype: torch.dtype) -> None:
    """RMSNorm's default epsilon follows the dtype. This fixes it at what it is for `dtype`."""
    for part in module.modules():
        if isinstance(part, nn.RMSNorm) and part.eps is None:
            # Versions of torch differ on whose epsilon half precision takes, so ask.
            small = torch.full((1,), 2.0**-12, dtype=dtype)
            takes_its_own = dtype == torch.float64 or float(nn.functional.rms_norm(small, (1,))) < 0.25
            part.eps = torch.finfo(dtype if takes_its_own else torch.float32).eps


def failures_by_design(module: nn.Module) -> dict[str, str]:
    """The checks that stock modules fail on purpose, with the reasons."""
    found = {}
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and (part.training or part.running_mean is None):
            found["batch"] = "batch norm in training mode takes its statistics from the whole batch"
        if isinstance(part, _EMBEDDINGS) and part.max_norm is not None:
            found |= dict.fromkeys(("differential", "purity"), "max_norm rescales rows in place, unseen by autograd")
        if isinstance(part, _EMBEDDINGS) and part.scale_grad_by_freq:
            found |= dict.fromkeys(("differential", "batch"), "scale_grad_by_freq divides the gradient by counts")
        if part.training and any("SpectralNorm" in type(p).__name__ for p in (part, *part._forward_pre_hooks.values())):
            found["differential"] = "spectral norm in training mode treats its power iteration as constant"
    return found


def padding_rows(module: nn.Module) -> dict[int, int]:
    """By the id of an embedding's weight."""
    embeddings = [part for part in module.modules() if isinstance(part, _EMBEDDINGS)]
    return {id(part.weight): part.padding_idx for part in embeddings if part.padding_idx is not None}


def in_place_parts(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if getattr(part, "inplace", False) is True]


def is_deliberate(error: BaseException) -> bool:
    """Raised as a check of arguments, or by stock modules with none of the user's code involved."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    stock = all(any(map(file.is_relative_to, _LIBRARIES)) for file in files)
    checked = bool(files) and files[-1].is_relative_to(_LIBRARIES[0]) and isinstance(error, ValueError)
    return stock or checked or isinstance(error, AssertionError | NotImplementedError) or type(error) is ValueError


def sequence_batch_axes(module: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int] | None:
    """By argument name, for a module that has `batch_first`. None for any other."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    if isinstance(module, _TRANSFORMERS):
        module = next(part for part in module.modules() if isinstance(part, nn.MultiheadAttention))
    if not isinstance(getattr(module, "batch_first", None), bool):
        return None
    if len(next(iter(shapes.values()))) < 3:  # one sequence, with no batch axis
        return {} if isinstance(module, _SEQUENCE_LAYERS) else None
    axes = {}
    for name, shape in shapes.items():
        if "padding_mask" in name:
            axes[name] = 0
        elif len(shape) >= 3 and "mask" not in name:
            axes[name] = 1 if name == "hx" or not module.batch_first else 0
    return axes
