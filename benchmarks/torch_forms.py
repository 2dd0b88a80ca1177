"""Each built-in layer that torch can express, written in torch: (layer, *operands) to the first output."""

import torch
from torch.nn import functional as F


def _pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


def _padded(layer, data, value=0.0):
    top, left, bottom, right = (_pair(layer.padding) * 2)[:4]
    return F.pad(data, (left, right, top, bottom), value=value)


def _pool(pool, layer, data, **options):
    if len(_pair(layer.padding)) == 2:
        return pool(data, layer.pool_size, layer.strides, layer.padding, **options)
    if pool is F.max_pool2d:
        return pool(_padded(layer, data, -torch.inf), layer.pool_size, layer.strides)
    counted = _padded(layer, torch.ones_like(data), float(layer.count_include_pad))
    return pool(_padded(layer, data), layer.pool_size, layer.strides) / pool(counted, layer.pool_size, layer.strides)


def _conv2d(layer, data, weight, bias):
    if len(_pair(layer.padding)) == 2:
        return F.conv2d(data, weight, bias, layer.strides, layer.padding, layer.dilations, layer.groups)
    return F.conv2d(_padded(layer, data), weight, bias, layer.strides, 0, layer.dilations, layer.groups)


def _dilation2d(layer, data, weight):
    if layer.data_layout == "NHWC":
        data, weight = data.permute(0, 3, 1, 2), weight.permute(2, 0, 1)
    windows = _padded(layer, data)
    for axis, taps, stride, dilation in zip(
        (2, 3), weight.shape[1:], *map(_pair, (layer.strides, layer.dilations)), strict=True
    ):
        windows = windows.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    out = (windows + weight[:, None, None]).amax((-2, -1))
    return out.permute(0, 2, 3, 1) if layer.data_layout == "NHWC" else out


def _along(layer, x, vector):
    return vector.reshape(-1, *[1] * (x.ndim - 1 - layer.axis % x.ndim))


def _margins(layer, sign):
    return [sign * margin for pair in reversed(layer.margins) for margin in pair]


def _batch_norm(layer, x, weight, bias):
    running = (None if v is None else torch.tensor(v).to(x) for v in (layer.running_mean, layer.running_var))
    return F.batch_norm(x, *running, weight, bias, layer.training, layer.momentum, layer.eps)


def _rotary(layer, x):
    positions, depth = x.shape[-2:]
    speeds = layer.base ** -(torch.arange(0, depth, 2, dtype=torch.float64, device=x.device) / depth)
    angles = torch.outer(torch.arange(positions, device=x.device) + layer.offset, speeds)
    a, b = (x[..., ::2], x[..., 1::2]) if layer.interleaved else x.chunk(2, -1)
    turned = torch.complex(a, b) * torch.complex(angles.cos().to(x), angles.sin().to(x))
    return torch.view_as_real(turned).flatten(-2) if layer.interleaved else torch.cat([turned.real, turned.imag], -1)


def _sparse_dense(layer, data, values, indices, indptr):
    height, width = values.shape[1:] or (1, 1)
    rows = torch.repeat_interleave(indptr.diff().long())
    shape = (len(indptr) - 1, data.shape[1] // width, *values.shape[1:])
    matrix = torch.sparse_coo_tensor(torch.stack([rows, indices.long()]), values, shape, check_invariants=False)
    if values.ndim == 3:
        matrix = matrix.to_dense().permute(0, 2, 1, 3).reshape(shape[0] * height, -1)
    out = torch.sparse.mm(matrix, data.T) if matrix.is_sparse else matrix @ data.T
    return out if layer.sparse_lhs else out.T


def _topk(layer, data):
    found = data.topk(layer.k if layer.k > 0 else data.shape[layer.axis], layer.axis, not layer.is_ascend)
    return found.indices if layer.ret_type == "indices" else found.values


def _plain(function):
    return lambda layer, *operands: function(*operands)


_PLAIN = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "abs": torch.abs,
    "square": torch.square,
    "sqrt": torch.sqrt,
    "log": torch.log,
    "add": torch.add,
    "multiply": torch.mul,
    "dense": F.linear,
    "embedding": F.embedding,
    "gramian": lambda x: x.flatten(2) @ x.flatten(2).mT / x[0, 0].numel(),
}

FORMS = {
    **{op: _plain(function) for op, function in _PLAIN.items()},
    "leaky_relu": lambda layer, x: F.leaky_relu(x, layer.alpha),
    "softplus": lambda layer, x: F.softplus(x, layer.beta, threshold=40),
    "bias": lambda layer, x, bias: x + _along(layer, x, bias),
    "scale": lambda layer, x, weight: x * _along(layer, x, weight),
    "sum": lambda layer, x: x.sum(layer.axis, layer.keepdims),
    "mean": lambda layer, x: x.mean(layer.axis, layer.keepdims),
    "max": lambda layer, x: x.amax(layer.axis, layer.keepdims),
    "reshape": lambda layer, x: x.reshape([size or x.shape[i] for i, size in enumerate(layer.shape)]).clone(),
    "transpose": lambda layer, x: (x.mT if layer.axes is None else x.permute(layer.axes)).contiguous(),
    "concat": lambda layer, *inputs: torch.cat(inputs, layer.axis),
    "pad": lambda layer, x: F.pad(x, _margins(layer, 1), value=layer.value),
    "crop": lambda layer, x: F.pad(x, _margins(layer, -1)),
    "tile": lambda layer, x: x.tile(layer.reps),
    "softmax": lambda layer, x: F.softmax(x, layer.axis),
    "log_softmax": lambda layer, x: F.log_softmax(x, layer.axis),
    "layer_norm": lambda layer, x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias, layer.eps),
    "rms_norm": lambda layer, x, weight: F.rms_norm(x, x.shape[-1:], weight, layer.eps),
    "batch_norm": _batch_norm,
    "mse_loss": lambda layer, prediction, target: F.mse_loss(prediction, target, reduction=layer.reduction),
    "cross_entropy_loss": lambda layer, logits, labels: F.cross_entropy(
        logits, labels.long(), ignore_index=layer.ignore_index, reduction=layer.reduction
    ),
    "conv2d": _conv2d,
    "max_pool2d": lambda layer, data: _pool(F.max_pool2d, layer, data),
    "avg_pool2d": lambda layer, data: _pool(F.avg_pool2d, layer, data, count_include_pad=layer.count_include_pad),
    "dilation2d": _dilation2d,
    "batch_matmul": lambda layer, a, b: (a.mT if layer.transpose_a else a) @ (b.mT if layer.transpose_b else b),
    "sparse_dense": _sparse_dense,
    "sparse_dense_padded": _sparse_dense,
    "argsort": lambda layer, data: data.argsort(dim=layer.axis, descending=not layer.is_ascend, stable=True),
    "topk": _topk,
    "rotary_embedding": _rotary,
    "causal_attention": lambda layer, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=layer.scale),
}

#: The same work with other random numbers: to time, not to compare.
RANDOM_FORMS = {
    "dropout": lambda layer, x: F.dropout(x, layer.rate),
    "gaussian_noise": lambda layer, x: torch.normal(x, layer.std),
}
