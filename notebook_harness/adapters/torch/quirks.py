"""The one table of what stock torch modules do by design that a check would take for a fault."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from notebook_harness.core.layer import Quirk

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
_TRANSFORMERS = (
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)
#: In place of a check's name: every copy that is run.
ALWAYS = "always"
_HARMLESS = Quirk("")


@dataclass(frozen=True)
class _Row:
    #: Takes a module, and whether the model round it is in training mode.
    applies: Callable[[Any, bool], bool]
    checks: tuple[str, ...]
    #: Changes that one module, in place, and nothing round it.
    neutralise: Callable[[Any], object]
    #: With no reason, nothing goes unjudged by neutralising it, so it needs no excuse.
    quirk: Quirk = _HARMLESS


def _use_running_statistics(norm: Any) -> None:
    if norm.running_mean is None:
        like = norm.weight if norm.weight is not None else torch.empty(0)
        norm.running_mean, norm.running_var = like.new_zeros(norm.num_features), like.new_ones(norm.num_features)
    norm.training = False


def _is_a(part: nn.Module, name: str) -> bool:
    """By the name of a class of torch's, so that its package need not be imported."""
    kinds = (kind for thing in (part, *part._forward_pre_hooks.values()) for kind in type(thing).__mro__)
    return any(name in kind.__name__ and kind.__module__.startswith("torch.") for kind in kinds)


def _has_torchs_forward(part: nn.Module) -> bool:
    return str(getattr(part.forward, "__module__", "")).startswith("torch.")


def _is_stock_dropout(part: nn.Module) -> bool:
    return isinstance(part, nn.modules.dropout._DropoutNd) and _has_torchs_forward(part)


def _setting(name: str, value: object) -> Callable[[Any], None]:
    return lambda part: setattr(part, name, value)


TABLE = (
    _Row(
        # One that is left training inside a model in evaluation mode was forgotten, and is a fault.
        lambda part, training: (
            isinstance(part, _BATCH_NORM) and ((part.training and training) or part.running_mean is None)
        ),
        ("batch",),
        _use_running_statistics,
        Quirk("batch norm in training mode takes its statistics from the whole batch", xfails=True),
    ),
    _Row(
        lambda part, _: part.training and _is_a(part, "SpectralNorm"),
        ("differential",),
        _setting("training", False),
        Quirk("spectral norm in training mode treats its power iteration as constant"),
    ),
    _Row(
        lambda part, _: isinstance(part, _EMBEDDINGS) and part.max_norm is not None,
        ("batch", "differential", "layout", "purity"),
        _setting("max_norm", None),
        Quirk("an embedding's max_norm rescales rows in place, unseen by autograd"),
    ),
    _Row(
        lambda part, _: isinstance(part, _EMBEDDINGS) and part.scale_grad_by_freq,
        ("batch", "differential"),
        _setting("scale_grad_by_freq", False),
        Quirk("an embedding's scale_grad_by_freq divides the gradient by counts"),
    ),
    _Row(
        lambda part, _: _is_a(part, "FakeQuantize") and _has_torchs_forward(part) and bool(part.fake_quant_enabled[0]),
        ("batch", "differential"),
        lambda part: (part.disable_fake_quant(), part.disable_observer()),
        Quirk("fake quantisation takes its scale from the whole batch, and passes gradients straight through"),
    ),
    # Without its mask, the samples can be moved and split.
    _Row(
        lambda part, _: _is_stock_dropout(part) and part.training and part.p > 0,
        ("batch", "sequence"),
        _setting("training", False),
    ),
    _Row(lambda part, _: type(part) is nn.RReLU and part.training, ("batch", "sequence"), _setting("training", False)),
    # Without autograd it would zero its padded positions, and so be another function than with it.
    _Row(lambda part, _: isinstance(part, nn.TransformerEncoder), (ALWAYS,), _setting("use_nested_tensor", False)),
)


def _rows(module: nn.Module, check: str, training: bool) -> list[tuple[_Row, nn.Module]]:
    rows = [row for row in TABLE if check in row.checks]
    return [(row, part) for part in (module.modules() if rows else ()) for row in rows if row.applies(part, training)]


def found_in(module: nn.Module, check: str, training: bool) -> list[Quirk]:
    return list(dict.fromkeys(row.quirk for row, _ in _rows(module, check, training)))


def neutralise(module: nn.Module, check: str, training: bool) -> None:
    """In place."""
    for row, part in _rows(module, check, training):
        row.neutralise(part)


def pin_epsilons(module: nn.Module, dtype: torch.dtype) -> None:
    """RMSNorm's default epsilon follows the dtype. This fixes it at what it is for `dtype`."""
    for part in module.modules():
        if isinstance(part, nn.RMSNorm) and part.eps is None:
            # Versions of torch differ on whose epsilon half precision takes, so ask.
            small = torch.full((1,), 2.0**-12, dtype=dtype)
            takes_its_own = dtype == torch.float64 or float(nn.functional.rms_norm(small, (1,))) < 0.25
            part.eps = torch.finfo(dtype if takes_its_own else torch.float32).eps


def padding_rows(module: nn.Module) -> dict[str, np.ndarray]:
    """By an embedding's weight, a mask of the row that gets no gradient."""
    rows = {
        id(p.weight): p.padding_idx
        for p in module.modules()
        if isinstance(p, _EMBEDDINGS) and p.padding_idx is not None
    }
    return {name: (np.arange(len(w)) == rows[id(w)])[:, None] for name, w in module.named_parameters() if id(w) in rows}


def running_buffers(module: nn.Module) -> set[str]:
    """Those that a call may change by design: saved ones in training mode, and a quantiser's in any mode."""
    return observers_buffers(module) | {
        f"{path}.{name}" if path else name
        for path, part in module.named_modules()
        for name in part._buffers
        if part.training and name not in part._non_persistent_buffers_set
    }


def observers_buffers(module: nn.Module) -> set[str]:
    """A quantiser's. They take their size from the first call, and nothing else in the module depends on it."""
    return {
        name
        for path, part in module.named_modules()
        if _is_a(part, "FakeQuantize") or _is_a(part, "Observer")
        for name, _ in part.named_buffers(path)
    }


def in_place_parts(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if getattr(part, "inplace", False) is True]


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
