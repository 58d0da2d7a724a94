"""Calls of every supported operator. `x` has shape (N, 3, 6, 7), and `p` makes a parameter."""

import torch
from torch.nn import functional as f

aten = torch.ops.aten


def call_arithmetic(x, p):
    y, positive = x.transpose(1, 2).flip(1).transpose(1, 2), x * x + 0.5
    return [
        *(
            torch.add(x, y, alpha=2),
            torch.sub(x, p(7), alpha=3),
            1 - x,
            x * p(3, 1, 1),
            x / positive,
        ),
        *(torch.div(x, 0.3, rounding_mode=mode) for mode in ("floor", "trunc")),
        *(x % 0.7, x**3.0, positive**0.3, 2**x, torch.addcmul(x, y, x, value=0.5), -x, x.abs()),
        *(
            positive.reciprocal(),
            positive.rsqrt(),
            positive.sqrt(),
            positive.log(),
            positive.log1p(),
        ),
        *(x.erf(), x.square(), x.sign(), x.floor(), x.sin(), x.cos(), x.exp(), x.tanh()),
        *(torch.minimum(x, y), torch.maximum(x, y), torch.max(x, y), torch.min(x, y)),
        *(x.clamp(-0.5, 0.5), x.clip(max=0.2), x.clamp_min(0), x.clamp_max(0.1), x.relu().clamp(0)),
    ]


def call_comparisons(x, p):
    a, b, signs = x > 0, x.flip(2) <= 0.3, x.sign()
    masks = [a & b, a | b, ~a, a.logical_not(), a.bitwise_and(b), a.bitwise_or(b), x < 0.1]
    masks += [x >= 0.2, signs == 1, signs != 1]
    return [
        *(x * mask.to(x.dtype) for mask in masks),
        *(torch.where(a, x, 2 * x), x.masked_fill(b, -3.0), a.type_as(x), (3 * x).long().float()),
        *(aten._to_copy(a, dtype=torch.float32), a.to("cpu", torch.float32), x.detach() * x),
        *(aten.alias(x), x.mT.contiguous(), x.clone(), f.dropout(x, training=False)),
        f.dropout2d(x, training=False),
    ]


def call_activations(x, p):
    x = 4 * x
    return [
        *(
            f.relu(x),
            f.relu6(x),
            f.hardtanh(x, -2, 3),
            f.leaky_relu(x, 0.2),
            f.gelu(x),
            f.elu(x, 2),
        ),
        *(f.gelu(x, approximate="tanh"), f.softplus(x, 2, 5), x.sigmoid(), f.silu(x), f.mish(x)),
        *(f.hardsigmoid(x), f.hardswish(x), f.prelu(x, p(3)), f.relu(x + 1, inplace=True)),
        f.hardtanh(f.relu(x), 0, 6),
    ]


def call_creation(x, p):
    n = x.shape[0]
    with torch.no_grad():  # A subgraph, which returns a size.
        size = n * 5
        ones = torch.ones(size)
    constants = [torch.arange(7) // 2, torch.arange(1, 15, 2.0), torch.linspace(0, 1, 7)]
    constants += [torch.full((7,), 2.0), torch.scalar_tensor(3), torch.zeros(7), torch.ones(6, 1)]
    constants += [x.new_full((7,), 2), x.new_zeros(7), x.new_ones(n, 1, 1, 1), torch.tensor([2.0])]
    constants += [torch.full_like(x, 3), torch.zeros_like(x), torch.ones_like(x), aten.fill(x, 2)]
    constants += [*torch.meshgrid(torch.arange(6), torch.arange(7), indexing="ij")]
    constants += [torch.ones(s).sum() for s in (n + 1, 3 * n - 2, (5 * n) // 2, 9 + (7 * n) % 4)]
    return [x * constant for constant in (*constants, (ones + torch.ones(size)).sum())]


def call_shapes(x, p):
    n, y = x.shape[0], x.permute(0, 3, 1, 2)
    return [
        *(
            x.view(n, 3, 2, 3, 7).transpose(1, 3),
            y.reshape(n, 21, 6),
            aten._unsafe_view(x, [n, -1]),
        ),
        *(
            x.flatten(2),
            x.flatten(1, 2).mT,
            x.unflatten(-2, (3, 2)).swapaxes(1, -1),
            y.reshape_as(x),
        ),
        *(
            x[:, :1].squeeze(1),
            x[:, :1, :1].squeeze((1, 2, 3)),
            x.unsqueeze(-1).expand(-1, -1, -1, -1, 2),
        ),
        *(x * p(7).expand_as(x), x.repeat(1, 2, 1, 2), x * p(7, 6).t(), torch.stack([x, -x], 2)),
        *(torch.cat([x, y.reshape_as(x)], -2), torch.concat([x, x], 1), x.roll((1, -2), (2, 3))),
        *(x * p(6, 7).roll(3), x.flip(1, 3), f.pad(x, (1, -2, 0, 1), value=2.0)),
        *(f.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")),
        x.flatten(1).view_as(x),
        aten.constant_pad_nd(x, [0, 0, 0, 0, 1, 1], 3),
    ]


def call_indexing(x, p):
    rows = torch.tensor([4, 0, 4])
    return [
        *(
            x[:, 1:, -4::2, :100],
            x.narrow(3, -3, 2),
            x[:, -1],
            *x.split([2, 4], 2),
            *x.split(3, -1),
        ),
        *(*x.chunk(2, 1), *x.unbind(1), x.unfold(2, 3, 2), x[:, :, rows], x[:, :, rows, rows + 1]),
        *(x.index_select(3, rows), x * f.embedding(rows, p(5, 7))[:, None]),
        *(x.slice_scatter(x[:, :, :2] * 2, 2, 1, 5, 2), x.select_scatter(-x[:, 0], 1, -1)),
        x.clone().copy_(x[:, :1]),
    ]


def call_reductions(x, p):
    q = p(7)
    return [
        *(
            x.mean((2, 3)),
            x.sum(1, keepdim=True),
            x.amax((1, 3)),
            x.amin(2),
            x.relu().max(1).values,
        ),
        *(x * q.max(), x * q.min(), x * q.mean(), x.var((1, 2), correction=0), x.std(3)),
        *(x.var(1, unbiased=False), x.std((2, 3), correction=1, keepdim=True), x.cumsum(2)),
        *(torch.linalg.vector_norm(x.relu(), order, 1) for order in (1, 2)),
        *(torch.linalg.vector_norm(x, torch.inf, 2), x.softmax(1), x.log_softmax(-1)),
        *(aten._softmax(x, 2, False), aten._log_softmax(x, 1, False), x @ x.mT, x @ q),
        *(x[:, 0, 0].mm(p(7, 2)), x[:, 0].bmm(x[:, 1].mT), torch.addmm(p(2), x[:, 0, 0], p(7, 2))),
        torch.baddbmm(p(6), x[:, 0], x[:, 1].mT, beta=2, alpha=0.5),
        torch.einsum("nchw,dc->nhd", x, p(2, 3)),
    ]


def call_pooling(x, p):
    return [
        *(
            f.max_pool2d(x.relu(), 3, 2, 1),
            f.max_pool2d(x, 2, ceil_mode=True),
            f.max_pool2d(x, 2, 1, 0, 2),
        ),
        *(
            f.max_pool2d(x, 2, 3, 1, ceil_mode=True),
            f.max_pool2d(x, (2, 3), return_indices=True)[0],
        ),
        *(
            f.avg_pool2d(x, 3, 2, 1, ceil, padded)
            for ceil in (False, True)
            for padded in (False, True)
        ),
        *(f.avg_pool2d(x, 2, divisor_override=3), f.adaptive_avg_pool2d(x, 1)),
        *(aten._adaptive_avg_pool2d(x, [4, 9]), f.adaptive_avg_pool1d(x[:, 0], 3)),
        *(f.adaptive_max_pool2d(x, (2, 3)), f.avg_pool2d(x[:, 0], 2)),
    ]


def call_resizing(x, p):
    modes = ("bilinear", "bicubic")
    return [
        *(f.interpolate(x, (9, 4), mode=m, align_corners=a) for m in modes for a in (False, True)),
        *(f.interpolate(x, scale_factor=1.7, mode=mode) for mode in (*modes, "nearest")),
        *(f.interpolate(x, (4, 9), mode=mode, antialias=True) for mode in modes),
        f.interpolate(x, (5, 10)),
    ]


def call_layers(x, p):
    return [
        *(
            f.conv2d(x, p(4, 3, 3, 2), p(4), (2, 1), (1, 0)),
            f.conv2d(x, p(6, 1, 3, 3), None, 1, 2, 2, 3),
        ),
        *(
            f.conv2d(x, p(3, 1, 3, 4), padding="same", groups=3),
            f.conv1d(x[:, 0], p(2, 6, 3), p(2), 2, 1),
        ),
        aten.convolution(x, p(2, 3, 1, 1), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
        *(f.linear(x, p(2, 7), p(2)), f.linear(x.permute(0, 2, 3, 1), p(2, 3))),
    ]


def call_normalization(x, p):
    mean, variance = torch.tensor([0.1, 0.2, -0.3]) * 1, torch.tensor([0.5, 1, 2]) * 1
    standardized = f.batch_norm(p(1, 6, 7), None, None, p(6), training=True)
    return [
        *(f.batch_norm(x, mean, variance, p(3), p(3)), x * standardized),
        aten._native_batch_norm_legit_no_training(x, p(3), None, mean, variance, 0.1, 1e-3)[0],
        *(
            f.layer_norm(x, (6, 7), p(6, 7), p(6, 7)),
            aten.native_layer_norm(x, [7], None, None, 0.1)[0],
        ),
        *(f.rms_norm(x, (7,), p(7)), f.group_norm(x.transpose(1, 2), 2, p(6), p(6))),
        aten.native_group_norm(x, p(3), None, x.shape[0], 3, 42, 1, 1e-5)[0],
        *(
            f.instance_norm(x, weight=p(3)),
            f.instance_norm(x, mean, variance, use_input_stats=False),
        ),
    ]


def call_attention(x, p):
    attend, y = f.scaled_dot_product_attention, x.flip(2)
    return [
        *(attend(x, y, x), attend(x, y, y, p(3, 6, 6), scale=0.5), attend(x, y, x, is_causal=True)),
        *(
            attend(x, y, x, (torch.arange(6) > 1)[None]),
            attend(x, y[:, :1], x[:, :1], enable_gqa=True),
        ),
    ]


class Calls(torch.nn.Module):
    """Returns the results of the function `call_<name>`, flattened and concatenated."""

    def __init__(self, name):
        super().__init__()
        self.function, self.weights = globals()[f"call_{name}"], torch.nn.ParameterList()

        def add_parameter(*shape):
            self.weights.append(torch.randn(shape))
            return self.weights[-1]

        self.function(torch.zeros(2, 3, 6, 7), add_parameter)

    def forward(self, x):
        weights = iter(self.weights)
        results = self.function(x, lambda *shape: next(weights))
        return torch.cat([result.reshape(x.shape[0], -1) for result in results], 1)
