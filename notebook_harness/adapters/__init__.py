"""Layers of other frameworks. Importing this teaches `as_layer` about them, and loads none."""

import sys

from notebook_harness.core.function import ADAPTERS
from notebook_harness.core.layer import Layer


def _torch_module(thing: object) -> Layer | None:
    torch = sys.modules.get("torch")  # nobody can hold a module without having imported torch
    if torch is None or not isinstance(thing, torch.nn.Module):
        return None
    from notebook_harness.adapters.torch import TorchModule

    return TorchModule(thing)


ADAPTERS.append(_torch_module)
