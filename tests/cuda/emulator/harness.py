"""Runs hand-written PTX, with no compiler in between."""

import numpy as np

from notebook_harness.cuda import arguments
from notebook_harness.cuda.compile.signature import Parameter
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.emulator import device
from notebook_harness.cuda.launch import Launch
from notebook_harness.cuda.session import LaunchRecord, Session

WIDTHS = {"pred": 1, "f16x2": 32, "bf16x2": 32, "tf32": 32, "e4m3x2": 16, "e5m2x2": 16}


def width(type_):
    return WIDTHS.get(type_) or int(type_.lstrip("bsuf"))


def launch(ptx, entry, *arrays, grid=1, block=1, shared=0):
    parameters = tuple(Parameter(f"p{i}", True, "", 8, 8) for i in range(len(arrays)))
    shape = (grid, 1, 1), (block, 1, 1)
    kernel = Compiled(entry, entry, parameters, ptx, {"ptx": ptx}, {})
    with arguments.bound(kernel, arrays) as bound:
        device.run(Launch(kernel, *shape, shared, bound), Session(), LaunchRecord(entry, "emulator", "", *shape))


def execute(code, result, types, rows, block=1):
    """Gives each thread a row's bits in %a0, %a1, …, and collects %d. `[%cell]` is a word of its own."""
    declare, load = [], []
    for i, type_ in enumerate(types):
        declare.append(f".reg .{'pred' if type_ == 'pred' else f'b{max(width(type_), 16)}'} %a{i};")
        load.append(f"ld.global.b64 %bits, [%cell+{8 * i}];")
        load.append(f"setp.ne.b64 %a{i}, %bits, 0;" if type_ == "pred" else f"cvt.u{width(type_)}.u64 %a{i}, %bits;")
    keep = "selp.b64 %bits, 1, 0, %d;" if result == "pred" else f"cvt.u64.u{width(result)} %bits, %d;"
    ptx = f""".entry k(.param .u64 rows) {{
      .reg .b64 %bits, %cell; .reg .b32 %i; .reg .pred %p;
      .reg .{"pred" if result == "pred" else f"b{max(width(result), 16)}"} %d; {" ".join(declare)}
      ld.param.u64 %cell, [rows]; mad.lo.u32 %i, %ctaid.x, %ntid.x, %tid.x; mad.wide.u32 %cell, %i, 32, %cell;
      {" ".join(load)} {code} {keep} st.global.b64 [%cell], %bits; ret; }}"""
    table = np.zeros((len(rows), 4), np.uint64)
    table[:, : len(types)] = np.array(
        [[v % 2 ** width(t) for v, t in zip(row, types, strict=True)] for row in rows], "u8"
    )
    launch(ptx, "k", table.view(np.uint8), grid=len(rows) // block, block=block)
    return table[:, 0].tolist()
