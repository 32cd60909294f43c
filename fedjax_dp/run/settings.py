"""Looks up what a config's settings name, whether they agree, and which of them have an effect."""

import dataclasses
import pkgutil
from collections.abc import Iterable, Mapping, Sequence, Set

from fedjax_dp import registry
from fedjax_dp.aliases import Value
from fedjax_dp.config import own_settings
from fedjax_dp.config.applies import idle_settings
from fedjax_dp.config.checks import check_combination
from fedjax_dp.config.loading import ConfigSource, resolve
from fedjax_dp.config.schema import Config, non_default
from fedjax_dp.errors import InputError, log
from fedjax_dp.methods import own
from fedjax_dp.methods.method import OPTIONAL_KEYS, Method, MethodConfig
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
    method = method_of(config)
    method.check(method_config(config))
    if config.may_choose_layer and not method.whitens:
        raise InputError(
            "model.layer=auto is for algorithm=whitened and closed_form. Give the layer's number, "
            "or sweep over model.layer."
        )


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


def unread_by_method(config: Config) -> Set[str]:
    """Returns the settings that the config's method could read, and does not."""
    method = method_of(config)
    unread = OPTIONAL_KEYS - method.reads(method_config(config))
    if method.scored_once and config.model.tune == "head":
        return unread | {"keep", "patience"}
    return unread


def idle(config: Config, in_sweep: bool = False) -> dict[str, str]:
    """Returns the settings that have no effect on this run, each with the reason."""
    return idle_settings(config.flat(), unread_by_method(config), in_sweep)


def warn_of_idle(config: Config, replaced: Iterable[str] = ()) -> None:
    """Warns of settings that are set but have no effect, or are `replaced` by an argument."""
    reasons = dict.fromkeys(replaced, "beside this call's own arguments") | idle(config)
    given = sorted(non_default(config.flat()).keys() & reasons)
    for reason in dict.fromkeys(reasons[key] for key in given):
        keys = ", ".join(key for key in given if reasons[key] == reason)
        log.warning("These have no effect %s: %s.", reason, keys)


def warn_of_idle_in_sweep(config: Config, varied: Iterable[str], members: Sequence[Config]) -> None:
    """Warns of the settings that are `varied` or set in `config`, and idle in every member."""
    keys = {*varied, *non_default(config.flat())}
    for member in members:
        keys &= idle(member, in_sweep=True).keys()
    if keys:
        log.warning("These have no effect on any member: %s.", ", ".join(sorted(keys)))
