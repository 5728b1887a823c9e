"""The layers that deep agents are made of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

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


class MLP(nn.Module):
    """Hidden layers at `precision`, then a linear one in full float32 if there are `outputs`."""

    widths: Sequence[int]
    outputs: int | None = None
    activation: Callable[[Array], Array] = nn.relu
    layer_norm: bool = False
    precision: Precision = "float32"
    noise: Any = None

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        x = jnp.concatenate(inputs, -1)
        for width in self.widths:
            x = Dense(width, self.precision, self.noise)(x)
            x = self.activation(nn.LayerNorm(dtype=x.dtype)(x) if self.layer_norm else x)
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
