"""The layers that deep agents are made of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_bias.core.randomness import coins

Activation = Literal["relu", "tanh", "elu", "gelu", "silu"]
Precision = Literal["tensorfloat32", "float32", "bfloat16"]

# The type of a matmul's operands, and how much of them an accelerator uses.
_ARITHMETIC = {
    "tensorfloat32": (jnp.float32, jax.lax.Precision.HIGH),
    "float32": (jnp.float32, jax.lax.Precision.HIGHEST),
    "bfloat16": (jnp.bfloat16, jax.lax.Precision.DEFAULT),
}


class Dense(nn.Module):
    """A linear layer with float32 weights, uniform in ±1/√fan_in, that multiplies at `precision`.

    With a `noise` scale it is a noisy layer, whose factorised noise is on when a "noise" key is.
    """

    features: int
    precision: Precision = "float32"
    noise: Any = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        fan_in, (dtype, precision) = x.shape[-1], _ARITHMETIC[self.precision]
        bound = fan_in**-0.5

        def uniform(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, minval=-bound, maxval=bound)

        def affine(name: str, x: Array, init: Callable[..., Array]) -> Array:
            kernel = self.param(f"{name}kernel", init, (fan_in, self.features))
            bias = self.param(f"{name}bias", init, (self.features,))
            return _matmul(x.astype(dtype), kernel.astype(dtype), precision) + bias.astype(dtype)

        y = affine("", x, uniform)
        if self.noise is None or not (self.has_rng("noise") or self.is_initializing()):
            return y
        normal = jax.random.normal(self.make_rng("noise"), (fan_in + self.features,))
        into, out = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [fan_in])
        scale = affine(
            "noise_", x * into, lambda _, shape: jnp.full(shape, self.noise * bound, jnp.float32)
        )
        return y + scale * out.astype(dtype)


class BatchRenorm(nn.Module):
    """Ioffe's batch renormalisation, which is plain batch normalisation for its first updates.

    Later, a batch is scaled by the running statistics, while gradients flow through its own.
    """

    momentum: float = 0.99
    warmup: int = 100_000
    epsilon: float = 1e-3

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        shape, x = x.shape[-1:], x.astype(jnp.float32)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "variance", jnp.ones, shape)
        updates = self.variable("batch_stats", "updates", jnp.zeros, ())
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        std = jnp.sqrt(variance.value + self.epsilon)
        if not train:
            return (x - mean.value) * (scale / std) + bias

        own_mean, own_variance = x.mean(0), x.var(0)
        own_std = jnp.sqrt(own_variance + self.epsilon)
        r, d = jnp.clip(own_std / std, 1 / 3, 3), jnp.clip((own_mean - mean.value) / std, -5, 5)
        is_warm = updates.value >= self.warmup
        r, d = jax.lax.stop_gradient((jnp.where(is_warm, r, 1), jnp.where(is_warm, d, 0)))
        mean.value += (1 - self.momentum) * (own_mean - mean.value)
        variance.value += (1 - self.momentum) * (own_variance - variance.value)
        updates.value += 1
        return (x - own_mean) * (scale * r / own_std) + (scale * d + bias)


class MLP(nn.Module):
    """Hidden layers at `precision`, then a linear one in full float32 if there are `outputs`."""

    widths: Sequence[int]
    outputs: int | None = None
    activation: Callable[[Array], Array] = nn.relu
    layer_norm: bool = False
    precision: Precision = "float32"
    noise: Any = None
    dropout: Any = None
    batch_norm: bool = False

    @nn.compact
    def __call__(self, *inputs: Array, train: bool = False) -> Array:
        x = jnp.concatenate(inputs, -1)
        x = BatchRenorm()(x, train) if self.batch_norm else x
        for width in self.widths:
            x = Dense(width, self.precision, self.noise)(x)
            if train and self.dropout is not None:
                # Flax's own draws take longer on a CPU than the layer's matmuls do.
                is_dropped = coins(self.make_rng("dropout"), self.dropout, x.shape)
                x = jnp.where(is_dropped, 0, x / (1 - self.dropout)).astype(x.dtype)
            x = self.activation(nn.LayerNorm(dtype=x.dtype)(x) if self.layer_norm else x)
            x = BatchRenorm()(x, train) if self.batch_norm else x
        return x if self.outputs is None else Dense(self.outputs, noise=self.noise)(x)


class Convolutions(nn.Module):
    """Unpadded convolutions of (features, kernel, stride), flattened at the end.

    They are patches and a matmul, because a vmapped convolution becomes a slow grouped one.
    """

    layers: Sequence[tuple[int, int, int]]
    activation: Callable[[Array], Array] = nn.relu
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for features, kernel, stride in self.layers:
            x = self.activation(Dense(features, self.precision)(patches(x, kernel, stride)))
        return x.reshape(len(x), -1)


def patches(images: Array, kernel: int, stride: int) -> Array:
    """[batch, rows, columns, kernel² * channels]. `stride` must divide the kernel and the image."""
    batch, height, width, channels = images.shape
    rows, columns, span = height // stride, width // stride, kernel // stride
    # Folding each stride x stride cell into the channels leaves a small kernel of stride one.
    cells = images.reshape(batch, rows, stride, columns, stride * channels).swapaxes(2, 3)
    cells = cells.reshape(batch, rows, columns, -1)
    shifted = [
        cells[:, i : rows - span + 1 + i, j : columns - span + 1 + j]
        for i in range(span)
        for j in range(span)
    ]
    return jnp.concatenate(shifted, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, precision: jax.lax.Precision) -> Array:
    return jnp.matmul(x, kernel, precision=precision)


def _matmul_forward(x: Array, kernel: Array, precision: jax.lax.Precision) -> tuple[Array, Any]:
    return jnp.matmul(x, kernel, precision=precision), (x, kernel)


def _matmul_backward(
    precision: jax.lax.Precision, inputs: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    # JAX's own rule computes the kernel's gradient transposed. The optimiser would then read it
    # out of memory order, which takes longer than the matmuls do.
    x, kernel = inputs
    batch = tuple(range(x.ndim - 1))
    return (
        jnp.matmul(gradient, kernel.T, precision=precision),
        jnp.tensordot(x, gradient, (batch, batch), precision=precision),
    )


_matmul.defvjp(_matmul_forward, _matmul_backward)
