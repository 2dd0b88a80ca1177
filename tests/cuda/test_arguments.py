import numpy as np
import pytest
import torch

import notebook_harness as nh
from tests.cuda.test_kernel import SCALE, scale


def test_a_tensor_view_keeps_its_storage_offset_and_may_require_grad():
    y, x = torch.zeros(6), torch.arange(10.0, requires_grad=True)
    scale(y[2:], x[3::2], torch.tensor(2.0), 3, block=4)
    assert y.tolist() == [0, 0, 6, 8, 10, 0]
    with pytest.raises(nh.KernelError, match="out-of-bounds write of y"):
        scale(y[4:], x, 1, 3, block=4)


def test_bfloat16_tensors():
    kernel = nh.Kernel.from_source("#include <cuda_bf16.h>\n" + SCALE, "scale<__nv_bfloat16>")
    y = torch.zeros(3, dtype=torch.bfloat16)
    kernel(y, torch.tensor([1, 2.5, -3], dtype=torch.bfloat16), 2, 3, block=3)
    assert y.tolist() == [2, 5, -6]
    with pytest.raises(nh.UsageError, match=r"must be a bfloat16 array, but got float16\. Convert it with \.to"):
        kernel(y, y.half(), 2, 3, block=3)


def test_a_tensor_on_another_device_is_copied_in_and_out():
    class Remote:
        """What a launch sees of a tensor on a GPU: its address is of no use on the host."""

        is_cpu = False

        def __init__(self, tensor):
            self.tensor = tensor

        def __getattr__(self, name):
            return getattr(self.tensor, name)

        def untyped_storage(self):
            storage = self.tensor.untyped_storage()
            methods = {"data_ptr": lambda: 256, "cpu": storage.clone, "copy_": storage.copy_}
            return type("Storage", (), methods)

    base = torch.arange(6.0)
    scale(Remote(base[3:]), Remote(base), 10, 3, block=3)
    assert base.tolist() == [0, 1, 2, 0, 10, 20]


@pytest.mark.gpu
def test_a_tensor_on_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    base = torch.arange(6.0, device="cuda")
    scale(base[3:], base, 10, 3, block=3)
    assert base.tolist() == [0, 1, 2, 0, 10, 20]


def test_a_struct_may_hold_pointers():
    source = """struct Span { int n; float* data; char step; };
    __global__ void k(Span s) { if (threadIdx.x < s.n) s.data[threadIdx.x * s.step] = 7; }"""
    kernel, y = nh.Kernel.from_source(source, "k"), np.zeros(4, np.float32)
    kernel((np.int32(2), y, np.int8(2)), block=4)
    assert y.tolist() == [7, 0, 7, 0]
    with pytest.raises(nh.KernelError, match="out-of-bounds write of field 1 of s"):
        kernel((np.int32(3), y, np.int8(2)), block=4)
    with pytest.raises(nh.UsageError, match="takes 24 bytes, but these fields take 16"):
        kernel((np.int32(3), y), block=4)
    with pytest.raises(nh.UsageError, match="needs a type for field 0"):
        kernel((3, y, np.int8(2)), block=4)
