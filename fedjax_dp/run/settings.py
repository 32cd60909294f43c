"""Looks up what a config's settings name, its method and its data, and checks that they agree."""

import dataclasses
import pkgutil
from collections.abc import Mapping, Set

from fedjax_dp import registry
from fedjax_dp.aliases import Value
from fedjax_dp.config import own_settings
from fedjax_dp.config.checks import check_combination
from fedjax_dp.config.loading import ConfigSource, resolve
from fedjax_dp.config.schema import Config
from fedjax_dp.data.store import Store
from fedjax_dp.ingest.loading import InMemory, load_store
from fedjax_dp.methods import own
from fedjax_dp.methods.method import Method, MethodConfig
from fedjax_dp.models.backbone import Backbone


def checked_config(
    source: ConfigSource, backbone: Backbone | None = None, algorithm: own.Algorithm | None = None
) -> Config:
    """Loads a config that can train. Objects from Python replace the settings of their names."""
    overrides: dict[str, object] = {}
    if backbone:
        overrides["model.backbone"] = "custom"
    if algorithm is not None:
        overrides["algorithm"] = algorithm
    config = resolve(source, overrides)
    check(config)
    return config


def check(config: Config) -> None:
    """Refuses settings that do not go together, as far as that shows without the data."""
    check_combination(config)
    method_of(config).check(method_config(config))


def method_of(config: Config) -> Method:
    if config.algorithm in registry.METHODS:
        return pkgutil.resolve_name(registry.METHODS[config.algorithm])
    return own.method(config.algorithm)


def method_config(config: Config) -> MethodConfig:
    sections = config.augment, config.client, config.server, config.head, config.privacy
    tune, warm_start = config.model.tune, bool(config.model.start)
    given = MethodConfig(config.rounds, config.cohort_size, tune, *sections, warm_start)
    return given._replace(own=config.own)


def own_defaults(algorithm: str) -> Mapping[str, Value]:
    """Returns the settings that an algorithm declares, by name. This runs the user's file."""
    return {} if algorithm in registry.METHODS else own.defaults(algorithm)


def with_own_defaults(config: Config) -> Config:
    """Checks the settings `own.NAME` and adds the algorithm's others, which define the run too."""
    values = own_settings.applied(own_defaults(config.algorithm), config.own, config.algorithm)
    return dataclasses.replace(config, own=values)


def keys_read(config: Config) -> Set[str]:
    """Returns those of `method.OPTIONAL_KEYS` that the config's method reads."""
    return method_of(config).reads(method_config(config))


def store_of(config: Config, in_memory: InMemory | None = None) -> Store:
    """Converts the config's data, or that `in_memory`, or finds it in the cache."""
    return load_store(config.data, in_memory)
