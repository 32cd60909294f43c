"""Attention (Vaswani et al. 2017) among the tokens of each image, with its own gradient.

JAX's gradient would keep several arrays of [tokens, tokens] for each head. This one keeps one, in
the type of the products. A GPU takes cuDNN's fused attention instead, if that passes a check.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import PyTree
from fedjax_dp.errors import log
from fedjax_dp.models.products import PLAIN, Form, product, written_transpose

_ALIGNMENT = 8  # Of tokens in bfloat16. For a GPU, XLA would otherwise pad the scores by copying.
_CPU_QUERIES = 256  # XLA's CPU kernel works in tiles of this many, so 257 take twice as long.
_CHECKED_EXAMPLES = 16
_TOLERANCE = 0.03  # Relative, between two ways of rounding to bfloat16.

_Arrays = tuple[jax.Array, ...]


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, form: Form, causal: bool = False
) -> jax.Array:
    """Computes softmax(q k / sqrt(d)) v for each head.

    Args:
        query: [N, Q, heads, d], of `form.result_type` as the other arrays are.
        key, value: [N, T, heads, d].
        form: how to take the products.
        causal: whether each query sees only the keys up to its own place.

    Returns:
        [N, Q, heads, d].
    """
    if causal or PLAIN.value:
        return jax.nn.dot_product_attention(query, key, value, is_causal=causal)
    may_fuse = query.dtype == jnp.bfloat16 and jax.default_backend() == "gpu"
    may_fuse &= query.shape[1] > 1  # The last block has only the class token's query.
    if may_fuse and _fused_agrees(query.shape[1:], key.shape[1:]):
        return _fused(query, key, value)
    return _unfused(query, key, value, form)


def _fused(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Calls cuDNN, for whose gradient JAX wants even lengths. A ViT's 197 tokens are padded."""
    arrays = [
        jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value)
    ]
    # The lengths are made of the queries, since under vmap JAX needs them mapped too.
    ones = jnp.where(query[:, 0, 0, 0] > 0, 1, 1).astype(jnp.int32)
    mixed = jax.nn.dot_product_attention(
        *arrays,
        query_seq_lengths=ones * arrays[0].shape[1],
        key_value_seq_lengths=ones * key.shape[1],
        implementation="cudnn",
    )
    return mixed[:, : query.shape[1]]


@functools.cache
def _fused_agrees(query_shape: tuple[int, ...], key_shape: tuple[int, ...]) -> bool:
    """Runs both ways on random arrays, mapped over examples as in training, and compares them.

    The last example is NaN, which must not reach the others' results or gradients. The others are
    copies of one, which must get the same bits wherever it stands.
    """
    rng = np.random.default_rng(0)
    shapes = query_shape, query_shape, key_shape, key_shape
    drawn = (rng.normal(size=(1, 1, *shape)).astype(jnp.bfloat16) for shape in shapes)
    arrays = [array.repeat(_CHECKED_EXAMPLES, axis=0) for array in drawn]
    for array in arrays:
        array[-1] = np.nan

    def results(way: Callable[..., jax.Array]) -> list[np.ndarray]:
        def example(cotangent: jax.Array, *inputs: jax.Array) -> _Arrays:
            mixed, backward = jax.vjp(way, *inputs)
            return mixed, *backward(cotangent)

        # The caller is being traced, perhaps under `pmap`. A thread of its own has none of that
        # context, and computes on this process's first device alone.
        with ThreadPoolExecutor(1) as thread:
            outputs = thread.submit(jax.jit(jax.vmap(example)), *arrays).result()
        return [np.asarray(y, np.float32)[:-1] for y in outputs]

    expected = results(functools.partial(_unfused, form=Form(jnp.bfloat16)))
    try:
        fused = results(_fused)
    except Exception as error:  # An old card or library refuses in many ways.
        log.info("cuDNN's attention is not used, since it does not run here: %s", error)
        return False
    pairs = zip(fused, expected, strict=True)
    agrees = all(np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b) for a, b in pairs)
    agrees &= all((result == result[0]).all() for result in fused)
    if not agrees:
        log.info("cuDNN's attention is not used, since it fails a check of its results.")
    return agrees


def _unfused(query: jax.Array, key: jax.Array, value: jax.Array, form: Form) -> jax.Array:
    (_, count, _, width), tokens = query.shape, key.shape[1]

    def by_head(x: jax.Array) -> jax.Array:
        spare = -x.shape[1] % _ALIGNMENT if form.dtype == jnp.bfloat16 else 0
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, spare), (0, 0)))

    query, key, value = map(by_head, (query * width**-0.5, key, value))
    rows = query.shape[2]
    step = math.ceil(rows / math.ceil(rows / _CPU_QUERIES)) if form.on_cpu else rows
    parts = [
        _mix(form, tokens, query[:, :, i : i + step], key, value) for i in range(0, rows, step)
    ]
    return jnp.concatenate(parts, axis=2)[:, :, :count].swapaxes(1, 2)


def _as_one_stack(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Has `function` take its arrays [..., M, K] as [B, M, K], also under vmap.

    With more leading axes, XLA widens bfloat16 products on a CPU and copies operands on a GPU.
    """

    def call(form: Form, tokens: int, *arguments: PyTree) -> PyTree:
        @jax.custom_batching.custom_vmap
        def stacked(*arguments: PyTree) -> PyTree:
            leading = arguments[-1].shape[:-2]
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), arguments)
            results = function(form, tokens, *flat)
            return jax.tree.map(lambda y: y.reshape(*leading, *y.shape[1:]), results)

        @stacked.def_vmap
        def mapped(size: int, batched: list[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
            def with_axis(x: jax.Array, has_it: bool) -> jax.Array:
                return x if has_it else jnp.broadcast_to(x, (size, *x.shape))

            results = stacked(*jax.tree.map(with_axis, list(arguments), batched))
            return results, jax.tree.map(lambda _: True, results)

        return stacked(*arguments)

    return call


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(form: Form, tokens: int, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Attends with scaled queries [..., Q, d] to the first `tokens` keys and values [..., T, d]."""
    return _forward(form, tokens, query, key, value)[0]


@_as_one_stack
def _forward(form: Form, tokens: int, *arrays: jax.Array) -> tuple[jax.Array, _Arrays]:
    query, key, value = (x.astype(form.dtype) for x in arrays)
    scores = product(query, key.mT, form.on_cpu).astype(jnp.float32)
    if tokens < key.shape[1]:
        scores += np.where(np.arange(key.shape[1]) < tokens, 0, -np.inf).astype(np.float32)
    weights = jax.nn.softmax(scores).astype(form.dtype)
    return product(weights, value, form.on_cpu), (query, key, value, weights)


@_as_one_stack
def _backward(form: Form, tokens: int, saved: _Arrays, cotangent: jax.Array) -> _Arrays:
    query, key, value, weights = saved
    times = functools.partial(product, on_cpu=form.on_cpu)
    of_weights = times(cotangent, value.mT).astype(jnp.float32)
    mean = (of_weights * weights).sum(axis=-1, keepdims=True)
    of_scores = (weights * (of_weights - mean)).astype(form.dtype)
    if form.on_cpu:  # It copies to transpose, so the narrow arrays are the ones to turn.
        of_key, of_value = (
            written_transpose(times(written_transpose(narrow), wide))
            for narrow, wide in ((query, of_scores), (cotangent, weights))
        )
        return times(of_scores, key), of_key, of_value
    return times(of_scores, key), times(of_scores.mT, query), times(weights.mT, cotangent)


_mix.defvjp(_forward, _backward)
