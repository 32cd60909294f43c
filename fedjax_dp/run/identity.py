"""What defines a run. It must be the same for the run to resume, and it keys the run's noise."""

import importlib.metadata

import jax

from fedjax_dp import __version__, files
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import Config, non_default
from fedjax_dp.errors import log
from fedjax_dp.plugins import Code
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run.build import Setup
from fedjax_dp.run.settings import method_config, method_of

_ONLY_SCORED = ("the val data", "the test data")
_BACKBONE, _ALGORITHM = "the backbone's code", "the algorithm's code"


def contents(setup: Setup, record: Json) -> dict[str, str]:
    """Digests the data, weights and code that the config led to.

    The user's own code keeps the digest in a resumed run's `record`, if only an upgrade changed it.
    """
    data, network = setup.data, setup.model.network
    found = data.dataset.digests | {
        "the weights": network.digest if network else "",
        _BACKBONE: network.name if network else "",
    }
    if setup.config.privacy.trust == "silo":  # Their number scales the noise.
        found["the silos"] = files.digest(len(data.dataset.silos))
    if data.public:
        found["the public data"] = data.public.digest
    if data.start:
        found["the start"] = data.start.digest
    if revision := method_of(setup.config).revision(method_config(setup.config)):
        found["the method"] = revision
    for name, code in _own_code(setup).items():
        earlier = record.get("contents", {}).get(name) or code.lowered
        same = earlier == code.lowered or _is_unedited(name, code, record["code"].get(name))
        found[name] = earlier if same else code.lowered
    return found


def code_record(setup: Setup) -> Json:
    """Records what lets a later installation tell an upgrade from an edit of the user's code."""
    codes = _own_code(setup).items()
    return {name: code._asdict() | {"lowered_by": _toolchain_digest()} for name, code in codes}


def fingerprint(config: Config, found: dict[str, str], plan: Plan) -> str:
    """Digests a run, to keep its noise apart from other runs'. `found` is its `contents`.

    Settings at their default are left out, so that adding a setting changes no existing result.
    """
    trained_on = {name: digest for name, digest in found.items() if name not in _ONLY_SCORED}
    noise = [plan.population, plan.noise_multipliers, *plan.correlation]
    return files.digest([non_default(config.shaping_the_rounds()), [trained_on, *noise]])


def _own_code(setup: Setup) -> dict[str, Code]:
    network, computation = setup.model.network, setup.stages[-1].executor.computation
    codes = {_BACKBONE: network and network.code, _ALGORITHM: computation.code}
    return {name: code for name, code in codes.items() if code}


def _is_unedited(name: str, code: Code, earlier: Json | None) -> bool:
    if earlier is None:  # The guarantee holds for any code.
        log.warning("This run's folder cannot show that %s is unedited. Going on as if so.", name)
        return True
    if earlier["lowered_by"] == _toolchain_digest():
        return earlier["lowered"] == code.lowered
    return earlier["written"] == code.written


def _toolchain_digest() -> str:
    """Digests all that can change how the same code lowers: versions, backend and JAX's flags."""
    versions = [__version__, jax.__version__, *map(importlib.metadata.version, ("flax", "optax"))]
    sample = jax.jit(lambda x: jax.nn.softmax(x @ x)).lower(jax.ShapeDtypeStruct((2, 2), "float32"))
    return files.digest([versions, jax.default_backend(), sample.as_text()])
