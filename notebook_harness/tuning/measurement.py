"""What is known of one configuration. The cache stores these."""

from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    NOT_COMPILED = "didn't compile"
    FINDING = "sanitizer finding"
    WRONG = "wrong result"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True)
class Measurement:
    status: Verdict
    #: Why it was rejected: a headline, then details. If it is ok, what about it is unverified.
    reason: str = ""
    #: Rejections of one kind are the same fault, met in different configurations.
    kind: str = ""
    #: The smallest relative fault that verification would have caught.
    sensitivity: float | None = None
    #: Whether the kernel ran to its end, so that there were outputs to observe.
    ran: bool = False
    bytes_moved: int | None = None
    flops: int | None = None
    #: Each timed launch on a GPU, in seconds. The emulator is never timed.
    times: list[float] = field(default_factory=list)
    #: Each observer's columns, by the observer's fingerprint.
    observed: dict[str, dict[str, float]] = field(default_factory=dict)
    #: How long all this took, which counts towards `seconds=`.
    spent: float = 0.0
    #: The outcome of the last full validation, if there was one.
    valid: bool | None = None
