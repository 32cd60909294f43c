"""What the server and the nodes send each other: a line of JSON, then arrays as safetensors.

    request   format_version, recipe, round, server    params, server state, clip bound
    answer    those, and request, one_user, nonce      the node's `Contribution`

`recipe` and `request` are digests, and `server` names the server's run folder. `round` counts from
1. Round 0 is the check that a node is ready, which has no arrays and spends nothing.
The header's `sha256` covers the rest of it and the arrays. A reader knows which arrays to expect,
and takes nothing else.
"""

import hashlib
import json
from typing import TypeVar

import jax
import numpy as np
import safetensors.numpy

from fedjax_dp.aliases import Json, PyTree
from fedjax_dp.engine.computation import Computation
from fedjax_dp.engine.round import State
from fedjax_dp.errors import InputError
from fedjax_dp.privacy.aggregators import Aggregator, Contribution

T = TypeVar("T")
FORMAT_VERSION = 2  # Format 1 had no `sha256`. Ledgers may still hold such messages.
SPENT = "The node has spent its budget on other requests."  # The one refusal that stops a server.
_HEADER = {"format_version": int, "recipe": str, "round": int, "server": str}
_DAMAGE = (LookupError, TypeError, ValueError, RecursionError, safetensors.SafetensorError)


class MessageError(InputError):
    """A message is refused. The reason says nothing of any data, so its sender may be told."""


def encode(header: Json, tree: PyTree) -> bytes:
    """Writes a message."""
    arrays = {str(i): np.array(leaf, order="C") for i, leaf in enumerate(jax.tree.leaves(tree))}
    header, body = header | {"format_version": FORMAT_VERSION}, safetensors.numpy.save(arrays)
    line = json.dumps(header | {"sha256": _checksum(header, body)})
    return f"{line}\n".encode() + body


def header_of(message: bytes) -> Json:
    """Checks a whole message and returns its header, or raises a MessageError."""
    try:
        line, body = message.split(b"\n", 1)
        header = json.loads(line)
        intact = all(type(header[key]) is kind for key, kind in _HEADER.items())
        if header["format_version"] != 1 or "sha256" in header:
            intact &= header.pop("sha256") == _checksum(header, body)
    except _DAMAGE:
        intact = False
    if not intact or header["format_version"] > FORMAT_VERSION:
        raise MessageError("The message is damaged, or from another release of fedjax_dp.")
    return header


def _checksum(header: Json, body: bytes) -> str:
    return hashlib.sha256(json.dumps(header, sort_keys=True).encode() + body).hexdigest()


def arrays_of(message: bytes, like: T, limit: float = np.inf) -> T:
    """Reads a message's arrays, or raises a MessageError.

    Args:
        message: from `encode`.
        like: a tree with the shapes and types that they must have.
        limit: what every magnitude must be below. NaN never is.

    Returns:
        The arrays, in the tree of `like`.
    """
    leaves, structure = jax.tree.flatten(like)
    try:
        arrays = safetensors.numpy.load(message.partition(b"\n")[2])
    except _DAMAGE as error:
        raise MessageError("The message's arrays are damaged.") from error
    wanted = {str(i): (leaf.shape, leaf.dtype) for i, leaf in enumerate(leaves)}
    if {name: (array.shape, array.dtype) for name, array in arrays.items()} != wanted:
        raise MessageError("The message's arrays do not have the recipe's shapes.")
    if not all((np.abs(array) < limit).all() for array in arrays.values()):
        raise MessageError("The message holds values that are NaN, infinite or too large.")
    return jax.tree.unflatten(structure, [arrays[name] for name in wanted])


def request_of(computation: Computation, state: State) -> State:
    """Keeps what users need of the server's state. Few methods send them the optimiser's."""
    reads_server = computation.broadcast is not Computation._field_defaults["broadcast"]
    return state._replace(server=state.server if reads_server else ())


def answer_of(aggregator: Aggregator, total: Contribution) -> PyTree:
    """Keeps the parts of a sum that the aggregator reads, which alone its accounting covers.

    The votes count only under an adaptive bound. The weight tells a node's size, and is read only
    by the plain mean of a run without privacy.
    """
    parts = {"vector": total.vector}
    if getattr(aggregator, "quantile", 0) > 0:
        parts["votes"] = total.votes
    if not aggregator.clips:
        parts["weight"] = total.weight
    return parts
