"""The transformer (Dosovitskiy et al. 2021) of ViT, DINOv2, SigLIP and CLIP, and a text tower."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_dp.models.attention import attend
from fedjax_dp.models.backbone import LORA, Layered
from fedjax_dp.models.products import PLAIN, PREPARED, Form, as_rows, low_rank_product, product

PROJECTIONS = ("query", "key", "value", "out")
_Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The shape of a transformer.

    Attributes:
        mlp: the hidden width of each block's MLP. 0: four times `width`.
        gated: whether that MLP is SwiGLU.
        attention_pool: whether a learned query pools the last tokens, in place of a class token.
        registers: how many learned tokens join the image's, with no position (Darcet et al. 2024).
        antialias: whether positions are smoothed when they are resized for another image size.
        pre_norm: whether a norm comes before the first block, in place of the patches' bias.
        projection: the width that a last, linear layer maps the features to. 0: there is none.
        causal: whether a token attends only to those up to itself.
    """

    width: int
    heads: int
    patch: int
    depth: int = 12
    eps: float = 1e-6
    tanh_gelu: bool = False
    layer_scale: bool = False
    pre_logits: bool = False
    mlp: int = 0
    gated: bool = False
    qkv_bias: bool = True
    attention_pool: bool = False
    quick_gelu: bool = False
    registers: int = 0
    antialias: bool = False
    pre_norm: bool = False
    projection: int = 0
    causal: bool = False


class Text(NamedTuple):
    """The shape of a text tower. `length` is in tokens."""

    arch: Architecture
    vocabulary: int
    length: int
    features: int

    @property
    def is_clip(self) -> bool:
        return self.arch.causal


class Dense(nn.Module):
    """A dense layer, plus (x A) B if it has LoRA variables (Hu et al. 2022).

    The adapter acts on the activations. Adding A B to the kernel would give each user a copy.
    """

    features: int
    on_cpu: bool
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, times_kernel: jax.Array | None = None) -> jax.Array:
        """Maps [..., D] to [..., features]. The caller may have x times the kernel already."""
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        transposed: jax.Array | None = self.get_variable(PREPARED, "kernel")
        y = product(x, kernel, self.on_cpu, transposed) if times_kernel is None else times_kernel
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype)
        if self.has_variable(LORA, "lora_a"):
            a, b = (self.variables[LORA][name].astype(y.dtype) for name in ("lora_a", "lora_b"))
            x = x.astype(y.dtype)
            y += (x @ a) @ b if PLAIN.value else low_rank_product(x, a, b)
        return y


class LayerNorm(nn.Module):
    """Normalises, scales and shifts the last axis in float32. It returns `form.result_type`.

    Its own gradient takes half of the time that JAX's does.
    """

    eps: float
    form: Form = Form()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        if PLAIN.value:
            return _normalized(self.eps, self.form, x, scale, bias)[0]
        return _layer_norm(self.eps, self.form, x, scale, bias)


def _normalized(
    eps: float, form: Form, x: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[jax.Array, _Arrays]:
    if form.result_type == jnp.float32:
        mean = _mean(x)
        variance = _mean((x - mean) ** 2)
    else:  # One kernel then makes x and both sums. Rounding hides the digits that are lost.
        x = jax.lax.optimization_barrier(x)
        mean = _mean(x)
        variance = jnp.maximum(_mean(x**2) - mean**2, 0)
    gain = jax.lax.rsqrt(variance + eps)
    return ((x - mean) * gain * scale + bias).astype(form.result_type), (x, mean, gain, scale)


def _norm_gradients(eps: float, form: Form, saved: _Arrays, cotangent: jax.Array) -> _Arrays:
    x, mean, gain, scale = saved
    # Or a GPU would compute the statistics again, in kernels that write more float32 arrays.
    cotangent, mean, gain = jax.lax.optimization_barrier((cotangent, mean, gain))
    normal, of_normal = (x - mean) * gain, cotangent * scale
    if form.on_cpu:  # A sum is several times slower with these two computed inside it.
        normal, of_normal, gain, cotangent = map(as_rows, (normal, of_normal, gain, cotangent))
    of_x = gain * (of_normal - _mean(of_normal) - normal * _mean(of_normal * normal))
    rows, cotangent = tuple(range(normal.ndim - 1)), cotangent.astype(jnp.float32)
    return of_x.reshape(x.shape), (cotangent * normal).sum(rows), cotangent.sum(rows)


_mean = functools.partial(jnp.mean, axis=-1, keepdims=True)
_layer_norm = jax.custom_vjp(lambda *inputs: _normalized(*inputs)[0], nondiff_argnums=(0, 1))
_layer_norm.defvjp(_normalized, _norm_gradients)


@functools.partial(jax.checkpoint, static_argnums=1)
def _gelu(x: jax.Array, arch: Architecture) -> jax.Array:
    """Applies GELU. Its gradient keeps only x, where JAX's would keep three arrays as large."""
    y = x.astype(jnp.float32)
    if arch.quick_gelu:
        y *= nn.sigmoid(1.702 * y)
    else:  # JAX's exact GELU goes through erfc, which XLA expands into far more work than erf.
        y = nn.gelu(y) if arch.tanh_gelu else 0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))
    return y.astype(x.dtype)


class _Layers(nn.Module):
    """The layers that a block and the attention pool are made of."""

    arch: Architecture
    form: Form

    @nn.nowrap
    def normalize(self, name: str, x: jax.Array) -> jax.Array:
        return LayerNorm(self.arch.eps, self.form, name=name)(x)

    @nn.nowrap
    def attention(self, x: jax.Array, queries: jax.Array | None) -> jax.Array:
        """Attends to the tokens x [N, T, D] from `queries` [N, Q, D], or else from x itself."""
        arch, on_cpu = self.arch, self.form.on_cpu
        layers = [Dense(arch.width, on_cpu, arch.qkv_bias, name=name) for name in PROJECTIONS[:3]]
        products: Sequence[jax.Array | None] = [None] * 3
        if x.dtype == jnp.bfloat16 and queries is None:
            # Memory limits an accelerator, and one product reads x and writes its gradient once.
            kernel = jnp.hstack([layer.get_variable("params", "kernel") for layer in layers])
            products = jnp.split(product(x, kernel, on_cpu), 3, axis=-1)
        inputs = x if queries is None else queries, x, x
        query, key, value = (
            layer(tokens, y).reshape(*tokens.shape[:2], arch.heads, -1)
            for layer, tokens, y in zip(layers, inputs, products, strict=True)
        )
        mixed = attend(query, key, value, self.form, arch.causal).reshape(inputs[0].shape)
        return Dense(arch.width, on_cpu, name="out")(mixed)

    @nn.nowrap
    def mlp(self, x: jax.Array) -> jax.Array:
        arch, on_cpu = self.arch, self.form.on_cpu
        hidden = functools.partial(Dense, arch.mlp or 4 * arch.width, on_cpu)
        y = hidden(name="fc1")(x)
        y = y * nn.silu(hidden(name="gate")(x)) if arch.gated else _gelu(y, arch)
        return Dense(arch.width, on_cpu, name="fc2")(y)


class Block(_Layers):
    """Maps tokens [N, T, D] to the first `outputs` of them, or to all if that is None."""

    outputs: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def scaled(x: jax.Array, name: str) -> jax.Array:
            if not self.arch.layer_scale:
                return x
            return x * self.param(name, nn.initializers.ones, x.shape[-1:])

        y = self.normalize("norm1", x)
        y = self.attention(y, None if self.outputs is None else y[:, : self.outputs])
        x = x[:, : self.outputs] + scaled(y, "gain1")
        return x + scaled(self.mlp(self.normalize("norm2", x)), "gain2")


class AttentionPool(_Layers):
    """Pools tokens [N, T, D] into [N, D] with a learned query."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        probe = self.param("probe", nn.initializers.zeros, (1, 1, self.arch.width))
        x = self.attention(x, jnp.tile(probe, (len(x), 1, 1)))[:, 0].astype(jnp.float32)
        return x + self.mlp(self.normalize("norm", x))


class VisionTransformer(Layered):
    """Its layers are its blocks. Pixels past the last patch are unused."""

    arch: Architecture
    remat: bool = False
    on_cpu: bool = False

    @property
    def depth(self) -> int:
        return self.arch.depth

    @nn.nowrap
    def outputs(self, x: jax.Array) -> Iterator[jax.Array]:
        arch, n = self.arch, len(x)
        grid = x.shape[1] // arch.patch
        x = x[:, : grid * arch.patch, : grid * arch.patch]
        x = x.reshape(n, grid, arch.patch, grid, -1).swapaxes(2, 3).reshape(n, grid**2, -1)
        patches = Dense(arch.width, self.on_cpu, not arch.pre_norm, name="patches")
        x = patches(x).astype(jnp.float32)
        form = Form(patches.get_variable("params", "kernel").dtype, self.on_cpu)
        if not arch.attention_pool:
            token = self.param("token", nn.initializers.zeros, (1, 1, arch.width))
            x = jnp.concatenate([jnp.tile(token, (n, 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.zeros, (1, *x.shape[1:]))
        if arch.registers:
            shape = (1, arch.registers, arch.width)
            registers = self.param("registers", nn.initializers.zeros, shape)
            x = jnp.concatenate([x, jnp.tile(registers, (n, 1, 1))], axis=1)
        if arch.pre_norm:
            x = LayerNorm(arch.eps, name="pre_norm")(x)
        block = nn.remat(Block) if self.remat else Block
        for i in range(arch.depth):
            if i:
                yield x
            # Only the class token leaves the last block, so its other outputs are not computed.
            outputs = 1 if i == arch.depth - 1 and not arch.attention_pool else None
            x = block(arch, form, outputs, name=f"block{i}")(x)
        yield self._features(x, form)

    @nn.nowrap
    def pooled(self, x: jax.Array) -> jax.Array:
        """Averages the patches of tokens [N, T, D], since an early class token knows little.

        Each is standardised first, or the few that are far longer than the rest would be all.
        """
        patches = x[:, 0 if self.arch.attention_pool else 1 : x.shape[1] - self.arch.registers]
        centred, side = patches - _mean(patches), math.isqrt(patches.shape[1])
        standard = centred * jax.lax.rsqrt(_mean(centred**2) + self.arch.eps)
        return super().pooled(standard.reshape(len(x), side, side, -1))

    @nn.nowrap
    def _features(self, x: jax.Array, form: Form) -> jax.Array:
        arch = self.arch
        norm = LayerNorm(arch.eps, name="norm")
        if arch.attention_pool:
            return AttentionPool(arch, form, name="pool")(norm(x))
        x = norm(x[:, 0])
        if arch.pre_logits:
            x = jnp.tanh(Dense(arch.width, self.on_cpu, name="pre_logits")(x))
        if arch.projection:
            x = Dense(arch.projection, self.on_cpu, use_bias=False, name="projection")(x)
        return x


class TextTransformer(nn.Module):
    """Maps token ids [N, length] to features [N, features].

    SigLIP's come from the last token. CLIP's, which is causal, come from the first token that ends
    the text, and that token must also be the padding.
    """

    text: Text

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        arch, vocabulary, length, features = self.text
        x = self.param("tokens", nn.initializers.zeros, (vocabulary, arch.width))[ids]
        x += self.param("positions", nn.initializers.zeros, (length, arch.width))
        for i in range(arch.depth):
            x = Block(arch, Form(), name=f"block{i}")(x)
        ends = (ids == ids[:, -1:]).argmax(axis=1) if arch.causal else -1
        x = LayerNorm(arch.eps, name="norm")(x[jnp.arange(len(x)), ends])
        return nn.Dense(features, use_bias=not self.text.is_clip, name="head")(x)
