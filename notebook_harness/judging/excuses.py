"""Every allowance beyond the derived bound. docs/tolerances.md prints this table, and a verdict lists those used."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Excuse:
    name: str
    #: What it covers. A verdict prints this.
    cause: str
    #: How far it goes.
    cap: str


#: How far a bound may be widened by what only the layer itself could show.
SELF_MEASURED_CAP = 16
#: The share of an array that may be near jumps which only the layer itself could show.
SELF_MEASURED_SHARE = 1 / 8

JUMP = Excuse(
    "jump",
    "rounding alone could cross a threshold, a kink or a tie",
    "twice the jump that the reference makes within 16 ulps (in a large gradient, twice their rms); "
    "with no reference, an eighth of the elements",
)
CHOICE = Excuse(
    "other choice",
    "rounding alone picks another index, as when a token goes to another expert in half precision",
    "indices that change in the reference within 16 ulps or, "
    "on extreme values, in the tested dtype or at a smaller scale",
)
STEEP = Excuse(
    "steep stretch",
    "a saturated result keeps the rounding error of the steep stretch beside it",
    "the derived bound, at the reference's steepest flip within a quarter of each input; "
    "in a gradient, the roundings of its peak where inputs don't saturate",
)
CANCELLING = Excuse(
    "cancelling terms",
    "a gradient carries the rounding of large terms that cancel, as attention's does on large inputs",
    "four roundings of upstream gradient × output × input, "
    "where the reference is steep nearby, constant or far from linear; "
    "never an error that stays the same at nearby points. "
    "Under a broadcast, the rounding of the other gradients, for one that cancels to zero",
)
CONSTANTS = Excuse(
    "constant terms",
    "on small inputs, a sum cancels against constants",
    "the derived bound at the output's usual size, if the layer's float64 copy is right",
)
PARTS = Excuse(
    "rounded parts",
    "each part's output is stored rounded, and the reference has no parts to show that",
    f"{SELF_MEASURED_CAP} times the derived bound, over the inputs' rms if that is below 1",
)
SELF_MEASURED = Excuse(
    "own conditioning",
    "with nothing finer to run, conditioning is measured on the layer itself",
    f"{SELF_MEASURED_CAP} times the derived bound, times the inputs' rms over their spread",
)
NARROW_SUMS = Excuse(
    "16-bit sums",
    "torch keeps a gradient's sum in half precision, or a tuned kernel its own",
    "the derived bound for such sums; never for a backward of your own",
)
KINK = Excuse(
    "kink",
    "an output on a kink has no derivative to compare",
    "the gradient lies between the one-sided slopes, or within twice the steeper where several kinks meet",
)
SURROGATE = Excuse(
    "surrogate",
    "the reference's backward is not its derivative, by design",
    "the gradient matches that backward, which autograd derives or whose forward jumps",
)
NOT_FINITE = Excuse(
    "not finite",
    "the reference's outputs or gradient are not finite, or the right gradient nearly overflows",
    "non-finite elements of the gradient; beside infinite outputs, only those that cause one",
)
REFUSED = Excuse(
    "refused",
    "a torch layer refuses a case on purpose",
    "an assertion, a `ValueError`, its own `TORCH_CHECK` or a stock module's size check",
)
OWN_EPSILON = Excuse(
    "own epsilon",
    "the layer adds its dtype's epsilon, so its float64 copy is another function",
    "a smooth difference that goes when the inputs grow, of at most 4 epsilons over a row's mean square",
)
QUIRK = Excuse(
    "stock quirk", "a stock torch module breaks a check by design", "the check runs with that module neutralised"
)
SHIFTED_DRAWS = Excuse(
    "shifted draws",
    "how many random numbers the layer draws depends on the other samples",
    "neighbours are scaled, not replaced",
)
STORED_DIGITS = Excuse(
    "stored digits", "a pair's outputs are typed with few decimals", "half a unit in the last of 3 to 12 decimals"
)

EXCUSES = tuple(value for value in list(globals().values()) if isinstance(value, Excuse))


def table() -> str:
    """In Markdown."""
    rows = (f"| {excuse.name} | {excuse.cause} | {excuse.cap} |" for excuse in EXCUSES)
    return "\n".join(("| excuse | when | cap |", "|---|---|---|", *rows))
