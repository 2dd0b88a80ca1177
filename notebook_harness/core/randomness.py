"""The process's global random generators: seeded for each call of a layer, and put back afterwards."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_KEPT = ContextVar("global generators are kept", default=False)


@contextmanager
def preserved() -> Iterator[None]:
    """Puts the global generators back. Only the outermost use pays for that."""
    if _KEPT.get():
        yield
        return
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state, token = torch.get_rng_state() if torch else None, _KEPT.set(True)
    try:
        yield
    finally:
        _KEPT.reset(token)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def seed_globals(seed: int) -> None:
    random.seed(int(seed))
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int(seed))


def global_states() -> object:
    """Equal only while the global generators stand at the same places."""
    torch, (_, keys, *place) = sys.modules.get("torch"), np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), place, torch and torch.get_rng_state().numpy().tobytes()
