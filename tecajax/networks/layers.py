"""The convolution and the BatchNorm of the built-in networks, with PyTorch's conventions."""

import flax.linen as nn
import jax

from tecajax.kernels.conv_algorithms import NHWC
from tecajax.kernels.convolution import conv_general_dilated

# PyTorch's default for weights: uniform within ±1/√fan_in.
torch_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Conv(nn.Module):
    """A square convolution with zero padding of `size // 2` on each edge, for any stride."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = False
    kernel_init: nn.initializers.Initializer = torch_uniform
    groups: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1] // self.groups, self.features)
        kernel = self.param("kernel", self.kernel_init, shape).astype(x.dtype)
        strides, padding = (self.stride,) * 2, [(self.size // 2,) * 2] * 2
        y = conv_general_dilated(x, kernel, strides, padding, None, None, NHWC, self.groups)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


def build_batch_norm(name: str) -> nn.BatchNorm:
    """Returns a BatchNorm layer in evaluation mode, with PyTorch's epsilon."""
    return nn.BatchNorm(use_running_average=True, epsilon=1e-5, name=name)
