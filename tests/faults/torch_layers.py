"""Torch modules, and autograd functions."""

import torch
from torch import nn
from torch.nn import functional

import notebook_harness as nh
from tests.faults import ROWS, planted


def custom(forward, backward):
    """An autograd function of one tensor. The scoreboard registers its `pair` as a custom operator too."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    layer = nh.from_torch(Custom.apply)
    layer.pair = forward, backward
    return layer


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def as_if_dense(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


@planted("reference", r"the reference gives")
def torch_tanh_gelu_for_erf_gelu(faulty):
    return nh.Spec(nn.GELU("tanh" if faulty else "none"), ROWS, reference=functional.gelu)


@planted("reference", r"bfloat16")
def torch_running_sum_in_bfloat16(faulty):
    def total(x):
        chunks = x.split(16, -1)
        return sum(chunk.sum(-1, dtype=x.dtype if faulty else torch.float32) for chunk in chunks).to(x.dtype)

    inputs = [nh.Input(("batch", 4096), low=1, high=2)]
    return nh.Spec(
        nh.from_torch(total), inputs, reference=lambda x: x.sum(-1), dtypes=["bfloat16"], dims={"batch": [1, 2, 4]}
    )


@planted("reference", r"its float64 form gives(.|\n)*offset")
def torch_one_pass_variance(faulty):
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2 if faulty else x.var(-1, correction=0)

    return nh.Spec(nh.from_torch(variance), [("batch", 32)])


@planted("reference", r"output 1 is")
def second_entry_of_a_dictionary_is_wrong(faulty):
    def moments(x, correction):
        return {"mean": x.mean(-1), "spread": x.std(-1, correction=correction)}

    layer = nh.from_torch(lambda x: moments(x, int(faulty)))
    return nh.Spec(layer, [("batch", 9)], reference=lambda x: moments(x, 0))


@planted("reference", r"the reference gives")
def boolean_mask_is_inverted(faulty):
    layer = nh.from_torch(lambda x, keep: x.masked_fill(keep if faulty else ~keep, 0))
    return nh.Spec(layer, [*ROWS, nh.Input(("batch", "n"), "bool")], reference=lambda x, keep: x * keep)


@planted("batch", r"changes when the other samples")
def attention_runs_along_the_batch(faulty):
    class SelfAttention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 1, batch_first=not faulty)

        def forward(self, x):
            return self.attention(x, x, x, need_weights=False)[0]

    return nh.Spec(seeded(SelfAttention), [("batch", 3, 4)])


@planted("differential", r"gradient of input 0 is")
def statistic_is_detached(faulty):
    def rms_norm(x):
        scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)
        return x * (scale.detach() if faulty else scale)

    return nh.Spec(nh.from_torch(rms_norm), [("batch", 64)], dtypes=["bfloat16"])


@planted("differential", r"gradient of weight 'gain' is missing")
def weight_is_read_through_data(faulty):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.bias = nn.Parameter(torch.ones(5)), nn.Parameter(torch.zeros(5))

        def forward(self, x):
            return x * (self.gain.data if faulty else self.gain) + self.bias

    return nh.Spec(Gain(), [("batch", 5)])


@planted("differential", r"gradient of input 0 is")
def silu_backward_drops_a_term(faulty):
    def backward(grad, x):
        gate = torch.sigmoid(x)
        return grad * gate * (1 + x * (1 - gate) * (not faulty))

    return nh.Spec(custom(functional.silu, backward), ROWS)


@planted("differential", r"gradient of input 0 is")
def tanh_gelu_backward_for_an_erf_forward(faulty):
    def backward(grad, x):
        return torch.ops.aten.gelu_backward(grad, x, approximate="tanh" if faulty else "none")

    return nh.Spec(custom(functional.gelu, backward), ROWS)


@planted("differential", r"gradient of input 0 is NaN")
def where_lets_a_nan_gradient_through(faulty):
    def root(x):
        return torch.where(x > 1, torch.sqrt(x if faulty else x.clamp(min=1)), x)

    return nh.Spec(nh.from_torch(root), ROWS)


@planted("differential", r"not the same from vjp as from forward")
def inference_path_differs_from_training(faulty):
    def gelu(x):
        return functional.gelu(x, approximate="tanh" if faulty and not torch.is_grad_enabled() else "none")

    return nh.Spec(nh.from_torch(gelu), ROWS)


@planted("differential", r"constant factor of about 1\.05")
def backward_is_wrong_in_half_precision_only(faulty):
    def backward(grad, x):
        return grad * torch.cos(x) * (1.05 if faulty and x.dtype == torch.float16 else 1)

    return nh.Spec(custom(torch.sin, backward), ROWS, dtypes=["float16"])


@planted("layout", r"when the upstream gradient is")
def upstream_indexed_with_the_inputs_strides(faulty):
    def backward(grad, x):
        return (grad.as_strided(x.shape, x.stride()) if faulty else grad) * torch.cos(x)

    return nh.Spec(custom(torch.sin, backward), ROWS)


@planted("layout", r"when the upstream gradient is (a )?broadcast")
def upstream_of_a_sum_is_misread(faulty):
    def backward(grad, x):
        return (as_if_dense(grad) if faulty and 0 in grad.stride() else grad) * torch.cos(x)

    return nh.Spec(custom(torch.sin, backward), ROWS)


@planted("layout", r"offset of one element")
def storage_offset_is_ignored(faulty):
    def forward(x):
        return torch.sin(x.as_strided(x.shape, x.stride(), 0) if faulty else x)

    return nh.Spec(custom(forward, lambda grad, x: grad * torch.cos(x)), ROWS)


@planted("layout", r"channels-last")
def channels_last_taken_for_contiguous(faulty):
    def forward(x):
        return torch.sin(as_if_dense(x) if faulty and x.is_contiguous(memory_format=torch.channels_last) else x)

    return nh.Spec(custom(forward, lambda grad, x: grad * torch.cos(x)), [("batch", 3, 4, 5)])


@planted("purity", r"backward overwrites its upstream gradient")
def torch_backward_overwrites_its_upstream(faulty):
    return nh.Spec(custom(torch.sin, lambda grad, x: (grad if faulty else grad.clone()).mul_(torch.cos(x))), ROWS)


@planted("purity", r"backward overwrites input 0")
def torch_backward_overwrites_a_saved_input(faulty):
    return nh.Spec(custom(torch.sin, lambda grad, x: (x.data if faulty else x.clone()).cos_() * grad), ROWS)


@planted("purity", r"forward overwrites input 0")
def operator_writes_to_its_input(faulty):
    def forward(x):
        return (x.data if faulty else x.clone()).neg_() * 2

    return nh.Spec(custom(forward, lambda grad, x: -2 * grad), ROWS)


@planted("purity", r"forward overwrites input 0")
def residual_is_added_in_place(faulty):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU(inplace=True)

        def forward(self, x):
            branch = self.act(2 * x)
            return x.add_(branch) if faulty else x + branch

    return nh.Spec(Residual(), ROWS)


@planted("purity", r"another forward runs before its backward")
def saved_on_the_class_and_not_the_context(faulty):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (Exp if faulty else ctx).slope = torch.cos(x)
            return torch.sin(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * (Exp if faulty else ctx).slope

    return nh.Spec(nh.from_torch(Exp.apply), ROWS)


@planted("purity", r"changes after a call on .*n=4099")
def long_sequence_rescales_the_cached_table(faulty):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("angles", torch.arange(64.0), persistent=False)

        def forward(self, x):
            if (n := x.shape[1]) > len(self.angles):
                self.angles = torch.arange(n, dtype=x.dtype) * (64 / n if faulty else 1)
            return x * torch.cos(self.angles[:n])

    return nh.Spec(Positions(), ROWS)


class Centre(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()), persistent)

    def forward(self, x):
        y = x - self.mean
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return y


@planted("serialization", r"after a call, saving and loading")
def running_mean_is_missing_from_the_state_dict(faulty):
    return nh.Spec(Centre(not faulty), ROWS, rebuild=lambda: Centre(not faulty))


@planted("serialization", r"after saving and loading")
def random_projection_is_a_plain_attribute(faulty):
    class Project(nn.Module):
        def __init__(self):
            super().__init__()
            (self.__setattr__ if faulty else self.register_buffer)("matrix", torch.randn(6, 3))

        def forward(self, x):
            return x @ self.matrix.to(x.dtype)

    return nh.Spec(Project(), [("batch", 6)], rebuild=Project)


@planted("serialization", r"after saving and loading")
def loading_transposes_a_square_weight(faulty):
    def transpose(module, state, *_):
        state["weight"] = state["weight"].T if faulty else state["weight"]

    module = seeded(lambda: nn.Linear(4, 4))
    module.register_load_state_dict_pre_hook(transpose)
    return nh.Spec(module, [("batch", 4)])


@planted("differential", r"gradient of input 1 is")
def handwritten_bias_gradient_is_summed_in_float16(faulty):
    class AddBias(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, grad):
            running = grad.numpy().cumsum(0, dtype=None if faulty else "float64")
            return grad, torch.from_numpy(running[-1:].sum(0)).to(grad.dtype)

    return nh.Spec(nh.from_torch(AddBias), [("batch", 24), (24,)], dtypes=["float16"])
