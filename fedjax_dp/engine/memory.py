"""How large a block fits in a device's memory."""

from collections.abc import Callable

import jax

from fedjax_dp.aliases import Params, PyTree
from fedjax_dp.engine.packing import Limits

_LANE_COPIES = 4  # A lane holds the trained tensors as delta, parameters, gradient and scratch.
_PROBE_ROWS = 13  # No layer is this wide, so arrays with this leading axis are activations.


def activation_bytes(
    apply: Callable[..., jax.Array], frozen: Params, params: Params, row: tuple[int, ...]
) -> int:
    """What the backward pass keeps for each example of the shape `row`. Nothing is compiled."""

    def kept(frozen: Params, params: Params, x: jax.Array) -> PyTree:
        return jax.vjp(lambda params: apply(frozen, params, x), params)[1]

    x = jax.ShapeDtypeStruct((_PROBE_ROWS, *row), "float32")
    leaves = [x, *jax.tree.leaves(jax.eval_shape(kept, frozen, params, x))]
    batched = [leaf for leaf in leaves if leaf.shape[:1] == (_PROBE_ROWS,)]
    return sum(leaf.size * leaf.dtype.itemsize for leaf in batched) // _PROBE_ROWS


def limits(
    memory: int, frozen: Params, params: Params, example_bytes: int, useful: Limits
) -> Limits:
    """As much of `useful` as fits: a quarter of the room for lanes, and one for activations."""
    frozen_bytes, params_bytes = (
        sum(x.nbytes for x in jax.tree.leaves(t)) for t in (frozen, params)
    )
    quarter = (memory - frozen_bytes) // 4
    users = quarter // max(1, _LANE_COPIES * params_bytes)
    examples = quarter // max(1, example_bytes)
    return Limits(max(1, min(useful.users, users)), max(1, min(useful.examples, examples)))
