"""One thing to run a layer on."""

import re
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from notebook_harness.core.inputs import BATCH, Sizes
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import FLOAT_TYPES

_ID = re.compile(
    rf"(?:(?P<variant>.+):)?(?P<sizes>(?:\w+=\d+,)*)(?P<dtype>{'|'.join(FLOAT_TYPES)}),"
    r"(?P<values>normal|negative|ties|infinite|example|skewed|zero-rows|zeros\d*|range(?:-low|-high)?"
    r"|(?:offset|scale|opposite)[+-]?\d+(?:\.\d+)?(?:e[+-]?\d+)?)(?P<random>,random-weights)?"
)


@dataclass(frozen=True)
class Case:
    """Its id spells it out, so that an id and a seed give the same arrays anywhere."""

    sizes: Sizes = field(hash=False)
    dtype: str
    #: A kind such as "normal", "ties", "zeros", "offset-1000" or "scale0.01". docs/specs.md lists them.
    values: str = "normal"
    random_weights: bool = False
    variant: str = ""
    seed: int = 0

    @cached_property
    def id(self) -> str:
        words = [*(f"{name}={size}" for name, size in self.sizes.items()), self.dtype, self.values]
        text = ",".join([*words, "random-weights"] if self.random_weights else words)
        return f"{self.variant}:{text}" if self.variant else text

    @classmethod
    def parse(cls, text: str, seed: int) -> Self:
        found = _ID.fullmatch(text)
        if not found:
            raise UsageError(
                f"{text!r} is not a case id. Copy one from a report; they look like batch=4,n=33,float32,normal"
            )
        sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", found["sizes"])}
        return cls(sizes, found["dtype"], found["values"], bool(found["random"]), found["variant"] or "", seed)

    def __str__(self) -> str:
        return self.id.replace(",", " ").replace(":", ": ")

    def __getitem__(self, name: str) -> Any:
        """A size, or a field such as "dtype"."""
        return self.sizes[name] if name in self.sizes else vars(self)[name]

    @property
    def is_empty(self) -> bool:
        return self.sizes.get(BATCH) == 0

    @property
    def is_extreme(self) -> bool:
        """Its values are there to provoke, and may well lie outside what a function is defined for."""
        return self.values.startswith(("offset", "scale", "opposite", "zero", "range"))

    @property
    def loud_values(self) -> str:
        """The kind of values that is far larger than usual, and still safe in its dtype."""
        return "scale10" if "16" in self.dtype else "scale100"

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream of its own for each purpose, so that what one check draws doesn't depend on the others."""
        return np.random.default_rng([self.seed, zlib.crc32(f"{self.id} {purpose}".encode())])
