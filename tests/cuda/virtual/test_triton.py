import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import gpu

pytest.importorskip("triton")


def test_the_example(command):
    done = command("check", "examples/triton_softmax.py", "--checks", "reference,gpu")
    assert done.returncode == 1 and "softmax is ok" in done.stdout and "faulty is NOT OK" in done.stdout, done
    assert "out-of-bounds read of x" in done.stdout and "tl.where(inside, tl.load(x + places)" in done.stdout


def test_products_tuples_scalars_and_tables_of_pointers(script):
    status, printed = script(
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def product(c, table, factors, negate, K: tl.constexpr):
            a, b = (tl.load(table).to(tl.pointer_type(tl.float16)), tl.load(table + 1).to(tl.pointer_type(tl.float16)))
            i, total = tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
            for k in range(0, K, 16):
                total += tl.dot(tl.load(a + i[:, None] * K + k + i), tl.load(b + (k + i[:, None]) * 16 + i))
            tl.store(c + i[:, None] * 16 + i, tl.where(negate, -total, total) * factors[0] + factors[1])

        a, b = torch.randn(16, 64, device="cuda").half(), torch.randn(64, 16, device="cuda").half()
        c, table = torch.empty(16, 16, device="cuda"), torch.tensor([a.data_ptr(), b.data_ptr()], device="cuda")
        product[(1,)](c, table, (0.5, -3), True, 64)
        product[(0,)](c, table, (0.5, -3), True, 64)
        torch.testing.assert_close(c, -0.5 * a.float() @ b.float() - 3)
        assert table[0] == a.data_ptr()
        """
    )
    assert status == 0, printed


def test_a_sum_over_fewer_elements_than_threads_is_no_race(script):
    status, printed = script(
        """
        import torch, triton, triton.language as tl
        import notebook_harness as nh

        @triton.jit
        def squares(y, x):
            values = tl.load(x + tl.arange(0, 64))
            tl.store(y, tl.sum(values * values, 0))

        def layer(x):
            squares[(1,)](y := x.new_empty(1), x)
            return y

        report = nh.validate(nh.from_torch(layer), [nh.Input((64,), grad=False)], batched=False, checks=["gpu"])
        assert report.ok and "Warning" not in str(report["gpu"].notes), (report, report["gpu"].notes)
        """
    )
    assert status == 0, printed


def test_in_place_work_races_only_if_the_value_is_kept(script):
    """The shifted stores change nothing in an array of zeros, and float atomics give other sums in another order."""
    _, printed = script(
        """
        import torch, triton, triton.language as tl
        import notebook_harness as nh

        @triton.jit
        def shift(x, total, by, HOW: tl.constexpr):
            i = tl.program_id(0) * 65 + tl.arange(0, 64)
            values = tl.load(x + i + by)
            if HOW == "copy":
                tl.store(x + i, values)
            elif HOW == "clamp":
                tl.store(x + i, tl.maximum(values, 0.0))
            elif HOW == "mask":
                tl.store(x + i, 0.0, mask=values >= 0)
            elif HOW == "branches":
                tl.store(x + i, tl.extra.libdevice.tanh(values))
            else:
                tl.store(x + i, 2 * values)
                tl.atomic_add(total + tl.arange(0, 64), values, sem="relaxed")

        @triton.jit
        def drain(count, total):
            sum = 0.0
            for _ in range(tl.load(count)):
                sum = sum / 2 + 1
            tl.store(total, sum)
            tl.store(count, 0)

        for how in ("copy", "clamp", "mask", "branches", "atomics"):
            for by in (0, 1):
                x = (torch.randn if how == "atomics" else torch.zeros)(20 * 65, device="cuda")
                try:
                    shift[(20,)](x, torch.zeros(64, device="cuda"), by, how)
                except nh.KernelError as error:
                    print(how, "by", by, error.faults[0].kind)
        drain[(1,)](torch.tensor([3], dtype=torch.int32), torch.zeros(1))
        print("drained")
        """
    )
    expected = [f"{how} by 1 race" for how in ("copy", "clamp", "mask", "branches", "atomics")]
    assert printed.splitlines()[:6] == [*expected, "drained"], printed


def test_a_refused_launch_names_its_line(script):
    status, printed = script(AUTOTUNED + "double[(1, 70000)](torch.ones(8), torch.ones(8), 8)")
    assert status == 1 and "it is launched at script.py:16" in printed, printed


AUTOTUNED = """
import torch, triton, triton.language as tl
import notebook_harness as nh

@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=["n"])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)

def layer(x):
    assert x.is_cuda
    y = torch.empty_like(x)
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y
"""


def test_every_configuration_is_judged(script):
    specs = """
def faulty(x):
    y = torch.zeros_like(x)
    double[lambda meta: (4 if meta["BLOCK"] == 32 else 1,)](x, y, len(x))
    return y

specs = [
    nh.Spec(nh.from_torch(f), [nh.Input((100,), grad=False)], reference=lambda x: 2 * x, batched=False, name=name)
    for name, f in (("sound", layer), ("faulty", faulty))
]"""
    _, printed = script(AUTOTUNED + specs, "check", "--checks", "reference,gpu")
    assert "sound is ok" in printed and "with the configuration BLOCK=64" in printed, printed


def test_outside_a_validation_each_configuration_runs_once(script):
    text = AUTOTUNED.replace("mask=i < n), mask", "mask=(i < n) | (BLOCK > 32)), mask")
    status, printed = script(text + "layer(torch.ones(96))")
    assert status == 1 and "script.py:9" in printed, printed


def test_tritons_files_count_towards_the_caches_limit(tmp_path, monkeypatch):
    from triton.runtime.cache import get_cache_manager

    monkeypatch.setenv("NOTEBOOK_HARNESS_CACHE", str(tmp_path))
    monkeypatch.setenv("NOTEBOOK_HARNESS_CACHE_MIB", "1")
    folders = []
    with nh.virtual_gpu():
        for number in range(12):
            get_cache_manager(f"{0:064x}").get_group("kernel.json")
            (entry := get_cache_manager(f"{number:064x}")).put(bytes(200_000), "kernel.ptx")
            os.utime(entry.cache_dir, (number, number))
            folders.append(entry.cache_dir)
        assert [number for number in range(12) if Path(folders[number]).exists()] == [0, 9, 10, 11]
        assert Path(get_cache_manager("f" * 64).put(bytes(2**21), "kernel.ptx")).exists()  # it may be half built


def test_launches_that_nobody_saw_are_named(monkeypatch):
    def unverified():
        return "\n".join(nh.validate(np.sin, [(3,)], checks=["reference", "gpu"]).unverified)

    monkeypatch.setattr(gpu, "stand_ins", set())
    assert "TRITON_INTERPRET" not in unverified()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "pycuda.compiler", SimpleNamespace())
    assert "under TRITON_INTERPRET" in unverified() and "--device emulator" in unverified()
