"""The Vision Transformer (Dosovitskiy et al. 2021) that ViT-B/16 and DINOv2 share."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_dp.models.backbone import LORA

PROJECTIONS = ("query", "key", "value", "out")


@dataclasses.dataclass(frozen=True)
class Architecture:
    width: int
    heads: int
    patch: int
    depth: int = 12
    eps: float = 1e-6
    tanh_gelu: bool = False
    layer_scale: bool = False
    pre_logits: bool = False


class Projection(nn.Module):
    """A square dense layer, plus (x A) B if it has LoRA variables (Hu et al. 2022).

    The adapter acts on the activations. Adding A B to the kernel would give each user a copy.
    """

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, width))
        y = x @ kernel + self.param("bias", nn.initializers.zeros, (width,))
        if self.has_variable(LORA, "lora_a"):
            y += (x @ self.get_variable(LORA, "lora_a")) @ self.get_variable(LORA, "lora_b")
        return y


class Block(nn.Module):
    """Tokens [N, T, D] -> [N, outputs, D]: the first `outputs` tokens, or all if that is None."""

    arch: Architecture
    outputs: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        arch = self.arch
        norm = functools.partial(nn.LayerNorm, arch.eps, use_fast_variance=False)
        query, key, value, out = (Projection(name=name) for name in PROJECTIONS)

        def heads(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:2], arch.heads, -1)

        def scaled(x: jax.Array, name: str) -> jax.Array:
            if not arch.layer_scale:
                return x
            return x * self.param(name, nn.initializers.ones, x.shape[-1:])

        y = norm(name="norm1")(x)
        x = x[:, : self.outputs]
        queries = heads(query(y[:, : self.outputs]))
        y = nn.dot_product_attention(queries, heads(key(y)), heads(value(y)))
        x += scaled(out(y.reshape(x.shape)), "gain1")
        y = nn.Dense(4 * arch.width, name="fc1")(norm(name="norm2")(x))
        # JAX's exact GELU goes through erfc, which XLA expands into far more work than erf.
        y = nn.gelu(y) if arch.tanh_gelu else 0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))
        return x + scaled(nn.Dense(arch.width, name="fc2")(y), "gain2")


class VisionTransformer(nn.Module):
    """Images [N, S, S, 3] -> the class token [N, width]. Pixels past the last patch are unused."""

    arch: Architecture
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        arch, n = self.arch, len(x)
        grid = x.shape[1] // arch.patch
        x = x[:, : grid * arch.patch, : grid * arch.patch]
        x = x.reshape(n, grid, arch.patch, grid, -1).swapaxes(2, 3).reshape(n, grid**2, -1)
        x = nn.Dense(arch.width, name="patches")(x)
        token = self.param("token", nn.initializers.zeros, (1, 1, arch.width))
        x = jnp.concatenate([jnp.tile(token, (n, 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.zeros, (1, *x.shape[1:]))
        block = nn.remat(Block) if self.remat else Block
        for i in range(arch.depth):
            # Only the class token leaves the last block, so its other outputs are not computed.
            x = block(arch, 1 if i == arch.depth - 1 else None, name=f"block{i}")(x)
        x = nn.LayerNorm(arch.eps, use_fast_variance=False, name="norm")(x[:, 0])
        return jnp.tanh(nn.Dense(arch.width, name="pre_logits")(x)) if arch.pre_logits else x
