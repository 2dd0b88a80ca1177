"""Each instruction against its model, on every combination of edge values."""

import itertools
import math
import operator
import re
from functools import partial, reduce

import ml_dtypes
import numpy as np
import pytest

from notebook_harness.cuda.emulator import jit
from notebook_harness.cuda.emulator.instructions.table import TABLE, as_markdown
from tests.cuda.emulator import models as m
from tests.cuda.emulator.harness import execute, width

INTEGERS, WORDS = "s16 u16 s32 u32 s64 u64".split(), "b16 b32 b64".split()
MODES, LOGIC = ("rn", "rz", "rm", "rp"), {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
#: By family: the code, the result's type, each operand's type or (type, values), and the model.
CASES = {}


def case(code, result, types, model):
    family = code.split(".")[0]
    if ";" not in code:
        code += f" %d, {', '.join(f'%a{i}' for i in range(len(types)))};"
    CASES.setdefault(family, []).append((code, result, types, model))


def same(code, count, model):
    type_ = code.split(".")[-1]
    case(code, type_, [type_] * count, model)


def integers(t):
    n, signed = width(t), t[0] == "s"
    for name, model in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "min": min,
        "max": max,
    }.items():
        same(f"{name}.{t}", 2, model)
    same(f"mul.hi.{t}", 2, lambda a, b: a * b >> n)
    same(f"mad.lo.{t}", 3, lambda a, b, c: a * b + c)
    same(f"mad.hi.{t}", 3, lambda a, b, c: (a * b >> n) + c)
    same(f"sad.{t}", 3, lambda a, b, c: abs(a - b) + c)
    for name in ("div", "rem"):
        same(f"{name}.{t}", 2, partial(m.divide, name))
    case(f"shr.{t}", t, [t, "u32"], lambda a, b: a >> min(b, n))
    for test in ("eq", "ne", "lt", "le", "gt", "ge", *(() if signed else ("lo", "ls", "hi", "hs"))):
        case(f"setp.{test}.{t}", "pred", [t, t], partial(m.compare, test))
    if signed:
        same(f"neg.{t}", 1, operator.neg)
        same(f"abs.{t}", 1, abs)
    if n < 64:
        case(f"mul.wide.{t}", wide := f"{t[0]}{2 * n}", [t, t], operator.mul)
        case(f"mad.wide.{t}", wide, [t, t, wide], lambda a, b, c: a * b + c)
    if n > 16:
        case(f"bfe.{t}", t, [t, "u32", "u32"], partial(m.extract, t))
        case(f"bfind.{t}", "u32", [t], lambda a: max(a, ~a).bit_length() - 1)
        case(f"bfind.shiftamt.{t}", "u32", [t], lambda a: n - max(a, ~a).bit_length() if max(a, ~a) else -1)
    if n > 16 and not signed:
        same_three = partial(case, result=t, types=[t] * 3)
        same_three(
            f"addc.{t} %d, 0, 0; add.cc.{t} %d, %a0, %a1; addc.{t} %d, %a2, 0;", model=lambda a, b, c: c + (a + b >> n)
        )
        same_three(
            f"subc.{t} %d, 0, 0; sub.cc.{t} %d, %a0, %a1; subc.{t} %d, %a2, 0;", model=lambda a, b, c: c - (a < b)
        )
        same_three(
            f"mad.lo.cc.{t} %d, %a0, %a1, %a2; madc.hi.{t} %d, %a0, %a1, 0;", model=lambda a, b, c: a * b + c >> n
        )
    if n == 32:
        low, unpack = partial(m.wrap, type_=f"{t[0]}24"), partial(m.pieces, signed=signed)
        same(f"mul24.lo.{t}", 2, lambda a, b: low(a) * low(b))
        same(f"mad24.hi.{t}", 3, lambda a, b, c: (low(a) * low(b) >> 16) + c)
        same(f"dp4a.{t}.{t}", 3, lambda a, b, c: c + int(np.dot(unpack(a, 1), unpack(b, 1))))
        same(f"dp2a.lo.{t}.{t}", 3, lambda a, b, c: c + int(np.dot(unpack(a, 2), unpack(b, 1)[:2])))
        same(f"dp2a.hi.{t}.{t}", 3, lambda a, b, c: c + int(np.dot(unpack(a, 2), unpack(b, 1)[2:])))

        def distances(a, b):
            return np.abs(np.subtract(unpack(a, 1), unpack(b, 1))).tolist()

        case(f"vabsdiff4.{t}.{t}.{t}.add", t, [t] * 3, lambda a, b, c: c + sum(distances(a, b)))
        same(f"vabsdiff4.{t}.{t}.{t}", 3, lambda a, b, c: int.from_bytes(bytes(distances(a, b)), "little"))


def words(t):
    n = width(t)
    for name, model in LOGIC.items():
        same(f"{name}.{t}", 2, model)
    same(f"not.{t}", 1, operator.invert)
    same(f"cnot.{t}", 1, operator.not_)
    same(f"mov.{t}", 1, lambda a: a)
    case(f"shl.{t}", t, [t, "u32"], lambda a, b: a << min(b, n))
    case(f"selp.{t}", t, [t, t, "pred"], lambda a, b, p: a if p else b)
    for sign in ("s32", "f32"):
        case(f"slct.{t}.{sign}", t, [t, t, sign], lambda a, b, c: a if c >= 0 else b)
    if n > 16:
        case(f"popc.{t}", "u32", [t], int.bit_count)
        case(f"clz.{t}", "u32", [t], lambda a: n - a.bit_length())
        same(f"brev.{t}", 1, lambda a: m.from_bits(m.bits_of(a, n)[::-1]))
        case(f"bfi.{t}", t, [t, t, ("u32", [0, 5, 31, 64, 257]), ("u32", [0, 1, 32, 70])], partial(m.insert, t))
        case(f"mov.{t} %d, {{%a0, %a1}};", t, [f"b{n // 2}"] * 2, lambda a, b: a | b << n // 2)
        case(f"mov.{t} {{_, %d}}, %a0;", f"b{n // 2}", [t], lambda a: a >> n // 2)


def real(code, count, model):
    """`model` takes single values. This adds pairs, `.ftz`, `.sat` and `.relu`."""
    *flags, t = code.split(".")
    single = t.removesuffix("x2")
    flush = partial(m.flushed, type_=single) if "ftz" in flags else float

    def one(*values):
        return flush(m.clamped(model(*map(flush, values)), flags))

    same(code, count, one if t == single else lambda *pairs: tuple(map(one, *pairs)))


def floats(t):
    single = t.removesuffix("x2")
    counts = {"fma": 3} if "bf" in t else {"add": 2, "sub": 2, "mul": 2, "fma": 3}
    counts |= {} if "16" in t else {"mad": 3, "div": 2, "rcp": 1, "sqrt": 1}
    for (name, count), mode in itertools.product(counts.items(), ("rn",) if "16" in t else MODES):
        real(f"{name}.{mode}.{t}", count, partial(m.arithmetic, name, mode, single))
    for extra in {"f32": ("ftz", "sat"), "f16": ("ftz", "sat", "relu"), "bf16": ("relu",)}.get(single, ()):
        real(f"fma.rn.{extra}.{t}", 3, partial(m.arithmetic, "fma", "rn", single))
    real(f"abs.{t}", 1, abs)
    real(f"neg.{t}", 1, operator.neg)
    for name, flag in itertools.product(("min", "max"), ("",) if t == "f64" else ("", ".NaN")):
        real(f"{name}{flag}.{t}", 2, partial(m.extreme, name, flag))
    for test in ("eq ne lt le gt ge equ neu ltu leu gtu geu num nan" if t in ("f32", "f16") else "").split():
        case(f"setp.{test}.{t}", "pred", [t, t], partial(m.compare, test))


def conversion(target, source):
    from_real, to_real = source in m.DTYPES, target in m.DTYPES
    if not from_real and not to_real:
        variants = ["", ".sat"]
    elif from_real and (not to_real or source == target):
        variants = [f".{mode}i" for mode in MODES]
    else:
        variants = [""] if from_real and width(source) < width(target) else [f".{mode}" for mode in MODES]
    for flags in variants:
        case(
            f"cvt{flags}.{target}.{source}",
            target,
            [source],
            partial(m.convert, target=target, source=source, flags=flags.split(".")),
        )


def atomic(update, t, model, count=2):
    operands, read = ", ".join(f"%a{i}" for i in range(1, count)), f"ld.b{width(t)} %d, [%cell];"
    case(f"atom.global.{update}.{t} %d, [%cell], {operands}; {read}", t, [t] * count, model)
    if update in ("add", "add.noftz"):
        case(f"atom.{update}.{t} %d, [%cell], {operands};", t, [t] * count, lambda old, *_: old)
        case(f"red.global.{update}.{t} [%cell], {operands}; {read}", t, [t] * count, model)


for type_ in INTEGERS:
    integers(type_)
for type_ in WORDS:
    words(type_)
for type_ in ("f32", "f64", "f16", "f16x2", "bf16", "bf16x2"):
    floats(type_)
for pair in itertools.product(["s8", "u16", "s32", "u32", "s64", "u64", "f16", "f32", "f64"], repeat=2):
    conversion(*pair)
conversion("bf16", "f32")
conversion("f32", "bf16")
for name, logic in LOGIC.items():
    same(f"{name}.pred", 2, logic)
    case(
        f"setp.lt.{name}.s32 %p|%d, %a0, %a1, !%a2;",
        "pred",
        ["s32", "s32", "pred"],
        lambda a, b, c, f=logic: f(a >= b, not c),
    )
    atomic(name, "b64", logic)
for type_ in ("s32", "u32", "s64", "u64"):
    for name, update in {"add": operator.add, "min": min, "max": max}.items():
        atomic(name, type_, update)
for type_ in WORDS:
    atomic("cas", type_, lambda old, expected, new: new if old == expected else old, 3)
atomic("exch", "b32", lambda old, new: new)
atomic("inc", "u32", lambda old, top: 0 if old >= top else old + 1)
atomic("dec", "u32", lambda old, top: top if old == 0 or old > top else old - 1)
atomic("add", "f64", partial(m.arithmetic, "add", "rn", "f64"))
atomic("add", "f32", lambda *ab: m.flushed(m.arithmetic("add", "rn", "f32", *(m.flushed(v, "f32") for v in ab)), "f32"))
atomic("add.noftz", "f16", half_sum := partial(m.arithmetic, "add", "rn", "f16"))
atomic("add.noftz", "f16x2", lambda a, b: tuple(map(half_sum, a, b)))
case("ld.global.s8 %d, [%cell];", "s32", ["s8"], lambda a: a)
case("ldu.global.v2.u16 {_, %d}, [%cell];", "u32", ["u32"], lambda a: a >> 16)
case("st.v2.u8 [%cell], {%a1, %a0}; ld.u16 %d, [%cell];", "u16", ["u8", "u8"], lambda a, b: a << 8 | b)
same("add.sat.s32", 2, lambda a, b: m.saturate(a + b, "s32"))
same("prmt.b32", 3, m.permute)
same("shf.l.wrap.b32", 3, lambda a, b, c: (b << 32 | a) << c % 32 >> 32)
same("shf.r.wrap.b32", 3, lambda a, b, c: (b << 32 | a) >> c % 32)
same("shf.l.clamp.b32", 3, lambda a, b, c: (b << 32 | a) << min(c, 32) >> 32)
same("shf.r.clamp.b32", 3, lambda a, b, c: (b << 32 | a) >> min(c, 32))
same("bmsk.clamp.b32", 2, lambda a, b: m.from_bits(a <= i < a + b for i in range(32)))
same("bmsk.wrap.b32", 2, lambda a, b: m.from_bits(a % 32 <= i < a % 32 + b % 32 for i in range(32)))
case("lop3.b32 %d, %a0, %a1, %a2, 0x1A;", "b32", ["b32"] * 3, lambda a, b, c: (a & b | c) ^ a)
case("fns.b32", "b32", ["b32", ("u32", [0, 3, 31]), ("s32", [0, 1, -1, 2, -5, 32, 33])], m.nth_set)
same("copysign.f32", 2, lambda a, b: math.copysign(b, a))
case("set.lt.u32.f64", "u32", ["f64"] * 2, lambda a, b: -(a < b))
case("set.ge.f32.s32", "f32", ["s32"] * 2, lambda a, b: float(a >= b))
same("set.neu.f16.f16", 2, lambda a, b: float(a != b))
same("set.le.f16x2.f16x2", 2, lambda a, b: (float(a[0] <= b[0]), float(a[1] <= b[1])))
case("set.eq.u32.f16x2", "u32", ["f16x2"] * 2, lambda a, b: 0xFFFF * (a[0] == b[0]) | 0xFFFF0000 * (a[1] == b[1]))
case("setp.gt.f16x2 %p|%d, %a0, %a1;", "pred", ["f16x2"] * 2, lambda a, b: a[1] > b[1])
case("cvt.ftz.sat.f32.f32", "f32", ["f32"], partial(m.convert, target="f32", source="f32", flags=["ftz", "sat"]))
case("cvt.rn.f16x2.f32", "f16x2", ["f32"] * 2, lambda a, b: (m.rounded(b, "f16"), m.rounded(a, "f16")))
case("cvt.rz.bf16x2.f32", "bf16x2", ["f32"] * 2, lambda a, b: (m.rounded(b, "bf16", "rz"), m.rounded(a, "bf16", "rz")))
TF32 = {1 + 2**-11: 1 + 2**-10, -1 - 2**-11: -1 - 2**-10, 1 + 2**-12: 1.0, math.inf: math.inf}
case("cvt.rna.tf32.f32", "f32", [("f32", list(TF32))], TF32.get)
case("div.approx.f32", "f32", [("f32", [3.0, math.inf]), ("f32", [2.0**127])], lambda a, b: a * 0)
same("szext.clamp.s32", 2, lambda a, b: m.wrap(a, f"s{min(b % 2**32, 32)}") if b else 0)
same("szext.wrap.u32", 2, lambda a, b: a % 2 ** (b % 32))
case("cvt.pack.sat.s16.s32", "u32", ["s32"] * 2, lambda a, b: m.saturate(a, "s16") << 16 | m.saturate(b, "s16") % 2**16)
case(
    "cvt.pack.sat.u4.s32.b32",
    "u32",
    ["s32"] * 3,
    lambda a, b, c: c << 8 | m.saturate(a, "u4") << 4 | m.saturate(b, "u4"),
)
for type_ in ("f32", "f16x2"):
    real(
        f"max.xorsign.abs.{type_}",
        2,
        lambda a, b: math.copysign(m.extreme("max", "", abs(a), abs(b)), math.copysign(1, a) * math.copysign(1, b)),
    )
case("cvt.rn.satfinite.f16.f32", "f16", ["f32"], lambda a: m.rounded(float(np.clip(a, -65504, 65504)), "f16"))
for name, holds in {
    "finite": math.isfinite,
    "infinite": math.isinf,
    "number": lambda a: a == a,
    "notanumber": math.isnan,
    "normal": lambda a: math.isfinite(a) and not 0 < abs(a) < 2**-126,
    "subnormal": lambda a: 0 < abs(a) < 2**-126,
}.items():
    case(f"testp.{name}.f32", "pred", ["f32"], holds)

#: The function, the range to try, and the ISA's bound: an absolute error plus a relative one.
APPROXIMATE = {
    "ex2.approx.f32": (np.exp2, (-126, 127), 0, 2**-23),  # half of it, for the sake of expf
    "lg2.approx.f32": (np.log2, (0.5, 2), 2**-22, 0),
    "lg2.approx.ftz.f32": (np.log2, (2, 1e9), 0, 2**-22),
    "sin.approx.f32": (np.sin, (-6.28, 6.28), 2**-20.5, 0),
    "cos.approx.f32": (np.cos, (-314, 314), 2**-14.7, 0),
    "tanh.approx.f32": (np.tanh, (-4, 4), 0, 2**-11),
    "rcp.approx.f32": (np.reciprocal, (0.1, 9), 0, 2**-23),
    "sqrt.approx.f32": (np.sqrt, (0.1, 9), 0, 2**-23),
    "rsqrt.approx.f32": (lambda x: 1 / np.sqrt(x), (0.1, 9), 0, 2**-22.9),
    "div.full.f32 %d, 0f40400000, %a0;": (lambda x: 3 / x, (0.1, 9), 0, 2**-22),
    "ex2.approx.f16": (np.exp2, (-13, 15), 0, 2**-9.9),
    "tanh.approx.f16": (np.tanh, (-4, 4), 2**-10.987, 0),
}
LANES = [value % 2**32 for value in (m.edges("s32") * 3)[:32]]
SIGNED = [m.wrap(value, "s32") for value in LANES]
#: What lane i gets, when the lanes offer LANES.
WARP = {
    "shfl.sync.up.b32 %d, %a0, 3, 0x1800, -1;": lambda i: LANES[i - 3 if i % 8 >= 3 else i],
    "shfl.sync.down.b32 %d, %a0, 35, 0x101f, -1;": lambda i: LANES[i + 3 if i % 16 < 13 else i],
    "shfl.sync.bfly.b32 %d, %a0, 8, 0x181f, -1;": lambda i: LANES[i & ~8],
    "shfl.sync.idx.b32 %d, %a0, 5, 0x1c1f, -1;": lambda i: LANES[i // 4 * 4 + 1],
    "shfl.sync.down.b32 %d|%p, %a0, 1, 31, -1; selp.b32 %d, 1, 0, %p;": lambda i: i < 31,
    "setp.lt.s32 %p, %a0, 0; vote.sync.ballot.b32 %d, !%p, -1;": lambda i: m.from_bits(v >= 0 for v in SIGNED),
    "setp.lt.s32 %p, %a0, 0; vote.sync.any.pred %p, %p, -1; selp.b32 %d, 1, 0, %p;": lambda i: True,
    "setp.lt.s32 %p, %a0, 0; vote.sync.all.pred %p, %p, -1; selp.b32 %d, 1, 0, %p;": lambda i: False,
    "setp.eq.s32 %p, %a0, 5; vote.sync.uni.pred %p, %p, -1; selp.b32 %d, 1, 0, %p;": lambda i: True,
    "match.any.sync.b32 %d, %a0, -1;": lambda i: m.from_bits(v == LANES[i] for v in LANES),
    "match.all.sync.b32 %d|%p, %a0, -1;": lambda i: 0,
    "match.all.sync.b32 %d|%p, 4, -1;": lambda i: -1,
    "redux.sync.add.s32 %d, %a0, -1;": lambda i: sum(LANES),
    "redux.sync.min.s32 %d, %a0, -1;": lambda i: min(SIGNED),
    "redux.sync.max.u32 %d, %a0, -1;": lambda i: max(LANES),
    **{f"redux.sync.{name}.b32 %d, %a0, -1;": lambda i, f=f: reduce(f, LANES) for name, f in LOGIC.items()},
    "mov.b32 %d, 0; setp.lt.u32 %p, %laneid, 5; @%p activemask.b32 %d;": lambda i: 31 * (i < 5),
    "setp.lt.s32 %p, %a0, 0; bar.red.popc.u32 %d, 0, %p;": lambda i: sum(v < 0 for v in SIGNED),
    "setp.lt.s32 %p, %a0, 0; barrier.red.and.pred %p, 1, 32, %p; selp.b32 %d, 1, 0, %p;": lambda i: False,
    "setp.lt.s32 %p, %a0, 0; bar.red.or.pred %p, 0, %p; selp.b32 %d, 1, 0, %p;": lambda i: True,
    "mov.b32 %d, %lanemask_le;": lambda i: 2 ** (i + 1) - 1,
    "cvta.global.u64 %cell, %cell; isspacep.global %p, %cell; selp.b32 %d, 1, 0, %p;": lambda i: True,
    "isspacep.shared %p, %cell; selp.b32 %d, 1, 0, %p;": lambda i: False,
    "prefetch.L2 [0]; prefetchu.L1 [0]; nanosleep.u32 9; membar.gl; fence.sc.cta; mov.b32 %d, %a0;": LANES.__getitem__,
}


@pytest.mark.parametrize("family", CASES)
def test_an_instruction_matches_its_model(family):
    wrong = []
    for code, result, operands, model in CASES[family]:
        types = [operand if isinstance(operand, str) else operand[0] for operand in operands]
        most = {1: 99, 2: 16}.get(len(types), 9)
        rows = list(itertools.product(*(m.edges(o)[:most] if isinstance(o, str) else o[1] for o in operands)))
        got = execute(code, result, types, [list(map(m.encode, row, types)) for row in rows])
        with np.errstate(all="ignore"):
            expected = [m.encode(model(*row), result) for row in rows]
        pairs = [
            (row, m.canonical(g, result), m.canonical(e, result))
            for row, g, e in zip(rows, got, expected, strict=True)
            if g != e
        ]
        wrong += [f"{code} on {row} gives {g}, not {e}" for row, g, e in pairs if g != e][:1]
    assert not wrong, "\n".join(wrong)


def approximated(code, values):
    dtype = np.dtype(np.float16 if "f16" in code else np.float32)
    type_, values = f"f{8 * dtype.itemsize}", np.array(values, dtype)
    got = execute(code if ";" in code else f"{code} %d, %a0;", type_, [type_], [[m.encode(v, type_)] for v in values])
    return values.astype(float), np.array(got, f"u{dtype.itemsize}").view(dtype).astype(float)


@pytest.mark.parametrize("code", APPROXIMATE)
def test_an_approximation_uses_much_of_its_bound_and_no_more(code):
    function, limits, absolute, relative = APPROXIMATE[code]
    x, got = approximated(code, np.random.default_rng(0).uniform(*limits, 2000))
    assert 0.45 < np.max(np.abs(got - function(x)) / (absolute + relative * np.abs(function(x)))) <= 1


@pytest.mark.parametrize("code", APPROXIMATE)
def test_an_approximation_keeps_what_is_exact(code):
    x, got = approximated(code, [0, -0.0, 1, 4, -140, 200, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = APPROXIMATE[code][0](x).astype(np.float16 if "f16" in code else np.float32).astype(float)
    exact = ~np.isfinite(expected) | (np.abs(np.frexp(expected)[0]) <= 0.5)
    np.testing.assert_array_equal(got[exact], expected[exact])


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_directed_fma_on_a_host_with_no_special_instructions(mode, monkeypatch):
    monkeypatch.setattr(jit, "host_has", lambda _: False)
    rows = np.random.default_rng(0).standard_normal((300, 3), np.float32).tolist()
    rows += itertools.product(m.edges("f32")[:6], repeat=3)
    code = f"/* cached apart */ fma.{mode}.f32 %d, %a0, %a1, %a2;"
    got = execute(code, "f32", ["f32"] * 3, [[m.encode(v, "f32") for v in row] for row in rows])
    assert got == [m.encode(m.arithmetic("fma", mode, "f32", *row), "f32") for row in rows]


@pytest.mark.parametrize(("type_", "dtype"), [("e4m3x2", ml_dtypes.float8_e4m3fn), ("e5m2x2", ml_dtypes.float8_e5m2)])
def test_float8_conversions(type_, dtype):
    """Every float8, each value halfway between two and its neighbours, and what is out of range."""
    every = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    halves = execute(
        f"cvt.rn.f16x2.{type_} %d, %a0;", "f16x2", [type_], [[byte << 8 | 255 - byte] for byte in range(256)]
    )
    np.testing.assert_array_equal(np.array(halves, "u4").view("f2").reshape(-1, 2), np.stack([every[::-1], every], 1))
    finite = np.unique(every[np.isfinite(every)])
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate(
        [every, ties, *(np.nextafter(ties, end) for end in (-np.inf, np.inf)), [1e9, -np.inf, 1e-30]], dtype="f4"
    )
    for source, flag in (("f32", ""), ("f32", ".relu"), ("f16x2", "")):
        with np.errstate(over="ignore"):
            given = x if source == "f32" else x.astype("f2")
        pairs = np.stack([given[::-1], given], 1)
        rows = pairs.view("u4")[:, ::-1].tolist()
        operands = ", ".join(f"%a{i}" for i in range(len(rows[0])))
        got = execute(f"cvt.rn.satfinite{flag}.{type_}.{source} %d, {operands};", type_, [source] * len(rows[0]), rows)
        expected = np.clip(pairs.astype("f4"), 0 if flag else finite[0], finite[-1]).astype(dtype).astype("f4")
        np.testing.assert_array_equal(np.array(got, "u2").view(dtype).reshape(-1, 2).astype("f4"), expected)


@pytest.mark.parametrize("code", WARP)
def test_a_warp_operation(code):
    assert execute(code, "b32", ["b32"], [[v] for v in LANES], block=32) == [WARP[code](i) % 2**32 for i in range(32)]


def test_no_instruction_goes_untested():
    code = " ".join([*WARP, *APPROXIMATE, *(row[0] for rows in CASES.values() for row in rows)])
    in_whole_kernels = {"bra", "call", "ret", "exit", "trap", "brkpt"}
    in_their_own_files = {"mma", "wmma", "ldmatrix", "movmatrix", "cp", "mbarrier", "createpolicy"}
    assert set(TABLE) - set(re.findall(r"(\w+)\.", code)) == in_whole_kernels | in_their_own_files


def test_the_docs_list_the_table(root):
    advice = "python -m notebook_harness.cuda.emulator.instructions prints the new list"
    assert as_markdown() in (root / "docs" / "instructions.md").read_text(encoding="utf-8"), advice
