"""Four ways to minimise a loss whose least value is 0. None needs a learning rate typed in."""

import functools
from collections.abc import Callable

import numpy as np

from notebook_harness.numerics.floats import rms

#: Gives the loss and its gradient. It ends a run by raising.
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

#: Adam's step, as a share of the starting values' size, and the decay of its two averages.
_ADAM_RATE, _MOMENTUM, _MEMORY = 0.2, 0.8, 0.999


def gradient_descent(objective: Objective, x: np.ndarray, steps: int) -> None:
    """The rate is the one that would end a round bowl in one step. It is halved whenever the loss rises."""
    loss, gradient = objective(x)
    rate = 2 * loss / (gradient @ gradient or np.inf)
    for _ in range(steps):
        moved = x - rate * gradient
        new_loss, new_gradient = objective(moved)
        if new_loss < loss:
            x, loss, gradient = moved, new_loss, new_gradient
        else:
            rate /= 2


def adam(objective: Objective, x: np.ndarray, steps: int) -> None:
    rate, mean, square = _ADAM_RATE * (rms(x) or 1), np.zeros_like(x), np.zeros_like(x)
    for step in range(1, steps + 2):
        _, gradient = objective(x)
        mean += (1 - _MOMENTUM) * (gradient - mean)
        square += (1 - _MEMORY) * (gradient**2 - square)
        spread = np.sqrt(square / (1 - _MEMORY**step))
        x = x - rate * mean / (1 - _MOMENTUM**step) / np.where(spread > 0, spread, 1)


def _with_scipy(method: str, objective: Objective, x: np.ndarray, steps: int, **options: float) -> None:
    from scipy import optimize

    optimize.minimize(objective, x, jac=True, method=method, options={"maxiter": steps, "gtol": 0, **options})


OPTIMISERS: dict[str, Callable[[Objective, np.ndarray, int], None]] = {
    "gradient descent": gradient_descent,
    "Adam": adam,
    "conjugate gradient": functools.partial(_with_scipy, "CG"),
    "L-BFGS": functools.partial(_with_scipy, "L-BFGS-B", ftol=0),
}
