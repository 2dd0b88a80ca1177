"""What the PTX ISA says that instructions give, in exact arithmetic. Nothing here comes from the emulator."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from tests.cuda.emulator.harness import width

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INFO = {type_: ml_dtypes.finfo(dtype) for type_, dtype in DTYPES.items()}
TO_INTEGER = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def limits(type_):
    low = -(2 ** (width(type_) - 1)) if type_[0] == "s" else 0
    return low, low + 2 ** width(type_) - 1


def wrap(value, type_):
    low, high = limits(type_)
    return (value - low) % (high - low + 1) + low


def saturate(value, type_):
    return max(limits(type_)[0], min(value, limits(type_)[1]))


def edges(type_):
    """The values most likely to show a mistake, the most telling first."""
    if type_ == "pred":
        return [0, 1]
    if type_.endswith("x2"):
        singles = edges(type_[:-2])
        return list(zip(singles, singles[3:] + singles[:3], strict=True))
    if type_ in DTYPES:
        eps, tiny, least, most = (float(getattr(INFO[type_], n)) for n in ("eps", "tiny", "smallest_subnormal", "max"))
        values = [
            0.0,
            -0.0,
            1 + eps,
            -1.0,
            least,
            most,
            -math.inf,
            math.nan,
            eps / 2,
            1 / 3,
            -tiny,
            2.5,
            1.5,
            -0.5,
            math.inf,
        ]
        values += [-most, tiny - least, 1 + 2**-11, 1 + 2**-8, 1 + 2**-11 + 2**-40, 65520, 2.0**31, -(2.0**63), 2**-25]
        return [rounded(value, type_) for value in values]
    low, high = limits(type_)
    values = [0, 1, -1, low, high, 0x1234_5678_9ABC_DEF1, 31, 32, 7, -7, 64, 16, 255, 2049, 2**24 + 1, high // 2 + 2]
    return list(dict.fromkeys(wrap(value, type_) for value in values))


def encode(value, type_):
    if type_.endswith("x2"):
        return encode(value[0], type_[:-2]) | encode(value[1], type_[:-2]) << 16
    if type_ in DTYPES:
        return int(np.array(value, DTYPES[type_]).view(f"u{width(type_) // 8}"))
    return int(value) % 2 ** width(type_)


def canonical(bits, type_):
    """All NaNs count as one."""
    if type_.endswith("x2"):
        return canonical(bits & 0xFFFF, type_[:-2]), canonical(bits >> 16, type_[:-2])
    if type_ in DTYPES and bits % 2 ** (width(type_) - 1) > encode(math.inf, type_):
        return "nan"
    return hex(bits)


def rounded(value, type_, mode="rn"):
    if value == 0 or (isinstance(value, float) and not math.isfinite(value)):
        return float(value)
    value, info = Fraction(value), INFO[type_]
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size, sign = abs(TO_INTEGER[mode](value / unit) * unit), -1 if value < 0 else 1
    if size > float(info.max):
        return sign * (math.inf if mode in ("rn", "rp" if sign > 0 else "rm") else float(info.max))
    return sign * float(size)


def flushed(value, type_):
    return math.copysign(0, value) if abs(value) < float(INFO[type_].tiny) else value


def clamped(value, flags):
    if "sat" in flags:
        return min(value, 1.0) if value > 0 else 0.0
    return 0.0 if "relu" in flags and value <= 0 else value


def _sum(product, sign, addend, type_, mode):
    total = product + Fraction(addend)
    if total:
        return rounded(total, type_, mode)
    if not product and sign == math.copysign(1, addend):
        return addend
    return -0.0 if mode == "rm" else 0.0


def arithmetic(name, mode, type_, *values):
    """Infinities, NaN and zeros follow NumPy. Everything else is exact, and then rounded."""
    a, b, c = (*values, 0.0, 0.0)[:3]
    if name in ("add", "sub"):
        name, b, c = "fma", 1.0, b if name == "add" else -b
    if name == "rcp":
        name, a, b = "div", 1.0, a
    ordinary = all(map(math.isfinite, (a, b, c)))
    if name in ("fma", "mad"):
        if not ordinary:
            return c if math.isfinite(a) and math.isfinite(b) else a * b + c
        return _sum(Fraction(a) * Fraction(b), math.copysign(1, a) * math.copysign(1, b), c, type_, mode)
    if name == "sqrt":
        if not ordinary or a <= 0:
            return float(np.sqrt(a))
        scaled = Fraction(a) * 4**700
        root = math.isqrt(int(scaled))
        return rounded((root + Fraction(root * root != scaled, 2)) / 2**700, type_, mode)
    if not ordinary or not a or not b:
        return float(np.multiply(a, b) if name == "mul" else np.divide(a, b))
    return rounded(Fraction(a) * Fraction(b) if name == "mul" else Fraction(a) / Fraction(b), type_, mode)


def extreme(name, flags, a, b):
    numbers = [value for value in (a, b) if not math.isnan(value)]
    if not numbers or (len(numbers) == 1 and "NaN" in flags):
        return math.nan
    return {"min": min, "max": max}[name](numbers, key=lambda value: (value, math.copysign(1, value)))


def compare(test, a, b):
    unordered = a != a or b != b
    if test in ("num", "nan"):
        return unordered == (test == "nan")
    name = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(test, test[:2])
    return test.endswith("u") if unordered else getattr(a, f"__{name}__")(b)


def convert(value, target, source, flags):
    mode = next((flag[:2] for flag in flags if flag[:2] in TO_INTEGER), "rn")
    whole = any(flag.endswith("i") for flag in flags)
    if source not in DTYPES and target not in DTYPES:
        return saturate(value, target) if "sat" in flags else value
    if "ftz" in flags and source == "f32":
        value = flushed(value, source)
    if target not in DTYPES:
        if math.isnan(value):
            return 2 ** (width(target) - 1) * (64 in (width(source), width(target)))
        return saturate(TO_INTEGER[mode](value) if math.isfinite(value) else value, target)
    if whole and math.isfinite(value):
        value = math.copysign(TO_INTEGER[mode](value), value)
    return clamped(rounded(value, target, mode), flags)


def bits_of(value, count=32):
    return [value >> i & 1 for i in range(count)]


def from_bits(bits):
    return sum(bit << i for i, bit in enumerate(bits))


def pieces(value, size, signed):
    return [int(piece) for piece in np.array([value % 2**32], "<u4").view(f"<{'i' if signed else 'u'}{size}")]


def extract(type_, a, start, length):
    count, start, length = width(type_), start & 255, length & 255
    bits = bits_of(a, count)
    sign = bits[min(start + length - 1, count - 1)] if type_[0] == "s" and length else 0
    return from_bits(bits[start + i] if i < length and start + i < count else sign for i in range(count))


def insert(type_, field, base, start, length):
    start, length, count = start & 255, length & 255, width(type_)
    return from_bits((field >> i - start if start <= i < start + length else base >> i) & 1 for i in range(count))


def permute(a, b, selectors):
    source = pieces(a, 1, False) + pieces(b, 1, False)
    chosen = [(source[selectors >> 4 * i & 7], selectors >> 4 * i & 8) for i in range(4)]
    return int.from_bytes(bytes(255 * (byte >> 7) if sign else byte for byte, sign in chosen), "little")


def nth_set(mask, base, count):
    span = range(base, base + 1) if count == 0 else range(base, 32) if count > 0 else range(base, -1, -1)
    return [*(i for i in span if mask >> i & 1), -1][min(max(abs(count), 1) - 1, sum(mask >> i & 1 for i in span))]


def divide(name, a, b):
    """Dividing by zero is unspecified. All ones is what GPUs are reported to give."""
    quotient = math.trunc(Fraction(a, b)) if b else 0
    return -1 if not b else quotient if name == "div" else a - quotient * b
