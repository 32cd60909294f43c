"""recipe.json: all that the server and the nodes must agree on, and nothing that is not public.

format_version
guarantee                   the terms that the noise gives, which every reader checks
settings                    without data, how to read it, seed, scoring or hardware
classes, multi_label        the labels
features                    the width of the inputs, or 0 for images
weights_digest              of the pretrained backbone
silos                       their number under privacy.trust=silo, or 0
rounds, noise_multipliers   of each stage
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.rules import Role
from fedjax_dp.config.schema import SETTINGS, Config, keys_of
from fedjax_dp.data.reading import csv_row
from fedjax_dp.data.store import Labels, Silos, Split, Store
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.errors import InputError, explained, log, some, suggest
from fedjax_dp.guarantee import DAMAGE, Guarantee
from fedjax_dp.methods.method import vector_shapes
from fedjax_dp.privacy.aggregators import Contribution
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run import build, settings
from fedjax_dp.run.model.network import ELSEWHERE
from fedjax_dp.storage import export

FORMAT_VERSION = 1
_OLDEST_RUN = 3  # Runs of earlier formats computed by other rules.
_ROUNDING = 1e-4  # Between two installations' accountants, as a share of epsilon.
_METHODS = ("fedopt", "whitened", "closed_form", "mime_lite")
_SITES_DATA = {"data.name", "data.path", "data.silo_column"}
# What a site or the server may set for itself. None of it bears on the guarantee.
_LOCAL = {key for key in keys_of("data.") if Role.LOCATION in SETTINGS[key].role}
_LOCAL -= {"data.classes", "data.multi_label"}
_LOCAL |= {"model.weights", "engine.backend", "engine.num_devices", "engine.block_size"}
_LOCAL |= {"engine.remat", "engine.compilation_cache"}
# What a recipe may hold. Users are the sites' own, all of them train, and every seed is secret.
_ALLOWED = {k for k in SETTINGS if not SETTINGS[k].role & (Role.INCIDENTAL | Role.AFTERWARDS)}
_ALLOWED -= (keys_of("data.") - _LOCAL) | _SITES_DATA | {"seed", "privacy.secret_seed"}
# These two define the model's inputs. The other ways to read data describe the pilot's files only.
_BRIGHTNESS = {"data.window", "data.bit_depth"}
_READING = (keys_of("data.") & _ALLOWED) - _BRIGHTNESS


class Public(NamedTuple):
    """A run that is built from the recipe alone, with one blank example in place of any data."""

    setup: build.Setup
    plan: Plan

    def total(self, index: int) -> Contribution:
        """Returns the shapes of a sum over users in that stage."""
        workload = self.setup.workload_of(self.plan.stages[index])
        hyper = build.member_of(self.setup.config, self.plan, "").hypers[index]
        computation = self.setup.executors[index].computation
        vector = vector_shapes(computation, workload, self.setup.params, hyper)
        number = jax.ShapeDtypeStruct((), np.float32)
        return Contribution(vector, number, number)  # type: ignore[arg-type]


class Recipe(NamedTuple):
    """The `content` of recipe.json, and its parts, which the module's docstring describes."""

    content: Json
    guarantee: Guarantee
    config: Config
    classes: list[str]
    multi_label: bool
    features: int
    weights_digest: str
    silos: int
    rounds: list[int]
    noise_multipliers: list[float]

    @classmethod
    def from_json(cls, content: Json) -> "Recipe":
        return cls(
            content,
            Guarantee.from_row(content["guarantee"]),
            Config().changed({"model.layer": "last"} | content["settings"]),
            list(map(str, content["classes"])),
            bool(content["multi_label"]),
            int(content["features"]),
            str(content["weights_digest"]),
            int(content["silos"]),
            list(map(int, content["rounds"])),
            list(map(float, content["noise_multipliers"])),
        )

    @property
    def digest(self) -> str:
        """Names the recipe in ledgers. Settings that a later release adds must not change it."""
        parsed = {
            part: {key: np.inf if value == "inf" else value for key, value in values.items()}
            for part, values in self.content.items()
            if part in ("guarantee", "settings")
        }
        return files.digest(self.content | parsed)

    def config_with(self, options: Mapping[str, object]) -> Config:
        """Returns the config of a node or the server that has these settings of its own."""
        for key in options:
            if key in SETTINGS and key not in _LOCAL:
                raise InputError(f"{key} is the recipe's to set. Leave it out.")
            if key not in _LOCAL:
                raise InputError(f"There is no option {key!r}. {suggest(key, sorted(_LOCAL))}")
        fixed: Json = {"data.classes": csv_row(self.classes), "data.multi_label": self.multi_label}
        if options.keys() & _BRIGHTNESS:  # The site's files have another scale.
            fixed |= {key: SETTINGS[key].default for key in _BRIGHTNESS - options.keys()}
        if self.config.privacy.enabled:
            fixed |= {"privacy.delta": self.guarantee.delta, "privacy.declared_silos": self.silos}
        return self.config.changed(dict(options) | fixed)

    def set_up(self, config: Config, hardware: Hardware) -> Public:
        """Builds the model, the stages and the plan, so that no site's data can bear on them."""
        if config.model.weights == ELSEWHERE:
            raise InputError(
                "The recipe was tuned on pretrained weights from a local path. Give their place "
                "here as model.weights."
            )
        config = dataclasses.replace(config, data=self.config_with({}).data)
        data = build.load_data(config, self._blank_store())
        setup = build.set_up(config, data, hardware)
        if (setup.network.digest if setup.network else "") != self.weights_digest:
            raise InputError("The recipe is for other pretrained weights. Set model.weights.")
        noise = {"rounds": self.rounds, "noise_multipliers": self.noise_multipliers}
        with explained("The recipe's stages are not those of its algorithm", ValueError, end="."):
            return Public(setup, build.make_plan(config, data, setup, noise))

    def verified(self, plan: Plan) -> Guarantee:
        """Accounts for the recipe's noise afresh, and refuses terms that it does not give."""
        stated, given = self.guarantee, plan.claim()
        same = stated.to_row() | {"epsilon": 0} == given.to_row() | {"epsilon": 0}
        if not (same and given.epsilon <= stated.epsilon * (1 + _ROUNDING)):
            raise InputError(
                f"The recipe states {stated.terms}, but its noise gives {given.terms}. Export it "
                "again, and do not edit it."
            )
        return given

    def calibrated(self) -> Json:
        """Plans the rounds and the noise afresh, and returns those parts of the content."""
        config = self.config_with({})
        plan = build.make_plan(config, build.load_data(config, self._blank_store()))
        return {
            "guarantee": plan.claim().to_row(),
            "rounds": [stage.rounds for stage in plan.stages],
            "noise_multipliers": plan.noise_multipliers,
        }

    def _blank_store(self) -> Store:
        side, zero = self.config.model.image_size, np.zeros(1, np.int32)
        row, dtype = ((self.features,), "f4") if self.features else ((side, side, 3), "u1")
        x = np.zeros((1, *row), dtype)
        y = np.zeros((1, len(self.classes)), np.uint8) if self.multi_label else zero
        silos = Silos(list(map(str, range(self.silos))), zero) if self.silos else None
        train = Split(x, y, zero, None, f"blank {x.shape}", "", silos=silos)
        return Store({"train": train}, Labels(self.classes, self.multi_label, True, []))


def of_run(run: PathLike) -> Recipe:
    """Takes the recipe from a finished run, or says why that could not be trained at real sites."""
    file = export.model_file(run)
    params, description = export.load_model(file)
    if not (record := export.run_record(file)):
        raise InputError(f"{file} has no recipe. Give the folder of the run that trained it.")
    if record["format_version"] < _OLDEST_RUN:
        raise InputError(
            f"{file.parent} has an older format. Train its config.json in a new folder."
        )
    pilot = resolve(file.parent / "config.json")
    config = pilot.changed({"model.layer": description["model"].get("layer") or "last"})
    guarantee = Guarantee.from_json(description["privacy"])
    problems = _problems(config)
    if guarantee.private and not config.data.classes:
        problems.append("the true class names may give a user away (set data.classes)")
    if guarantee.private and not config.privacy.declared_population:
        problems.append("the true number of users is not public (set privacy.declared_population)")
    if guarantee.private and guarantee.trust == "silo" and not config.privacy.declared_silos:
        problems.append("the true number of silos is not public (set privacy.declared_silos)")
    if problems:
        raise InputError(
            f"This run cannot be repeated on Flower: {'; '.join(problems)}. Train it again in a "
            f"new folder, with --config={file.parent / 'config.json'} and --config.KEY=VALUE."
        )
    flat = config.flat()
    kept: Json = {key: value for key, value in flat.items() if key in _ALLOWED - _READING}
    if reading := sorted(key for key in _READING if flat[key] != SETTINGS[key].default):
        log.info("The recipe leaves out %s. Each site sets its own.", ", ".join(reading))
    kept["privacy.declared_population"] = guarantee.population
    # A local path means nothing at another site, so each machine gives its own.
    backbone, weights = (description["model"][key] for key in ("backbone", "weights"))
    if _is_local(backbone):
        kept["model.backbone"] = ELSEWHERE
    if _is_local(backbone) or _is_local(weights):
        kept["model.weights"] = ELSEWHERE
    content = {
        "format_version": FORMAT_VERSION,
        "guarantee": guarantee.to_row(),
        "settings": kept,
        "classes": description["class_names"],
        "multi_label": description["multi_label"],
        "features": len(params["head/kernel"]) if config.model.backbone == "none" else 0,
        "weights_digest": description["weights_digest"],
        "silos": guarantee.stages[-1].get("silos", 0),
        "rounds": record["rounds"],
        "noise_multipliers": record["noise_multipliers"],
    }
    if pilot.may_choose_layer:  # The sites take its layer, and so need not pay for the choice.
        content |= Recipe.from_json(content).calibrated()
    return Recipe.from_json(json.loads(files.to_json(content)))


def read(path: Path) -> Recipe:
    """Reads a recipe.json, and refuses any that `of_run` would not have made."""
    content = files.read_json(path)
    with explained(f"{path} is not a recipe from fedjax_dp", *DAMAGE, cause=repr):
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise InputError(f"{path} has the format {version}. Upgrade fedjax_dp.")
        if extra := content["settings"].keys() - _ALLOWED:
            raise InputError(f"{path} sets {some(sorted(extra))}, which no recipe may.")
        recipe = Recipe.from_json(content)
        if min(recipe.rounds) < 1 or not recipe.config.privacy.declared_population:
            raise ValueError("it needs rounds and a population")
        if not all(0 <= z < np.inf for z in recipe.noise_multipliers):
            raise ValueError("its noise is not a finite number from 0")
    if problems := _problems(recipe.config):
        raise InputError(f"{path} cannot run on Flower: {'; '.join(problems)}.")
    settings.check(recipe.config)
    return recipe


def _problems(config: Config) -> list[str]:
    """Lists the settings that real sites cannot follow, each with its fix."""
    privacy, private = config.privacy, config.privacy.enabled
    rules: dict[str, object] = {
        f"a node runs only built-in methods whose users keep no state (set algorithm to one of "
        f"{', '.join(_METHODS)})": config.algorithm not in _METHODS,
        "a node runs no code of yours (set model.backbone to a built-in one or a checkpoint)": (
            config.model.backbone_name == "custom"
        ),
        "only the server or the silos can add the noise (set privacy.trust to central or silo)": (
            private and privacy.trust not in ("central", "silo")
        ),
        "each node draws its own users (set privacy.sampling to poisson or full)": (
            privacy.sampling not in ("poisson", "full")
        ),
        "correlated noise needs users who take turns (set privacy.noise=independent)": (
            private and privacy.noise != "independent"
        ),
        "the server has nothing to score on (set keep=last, patience=0)": config.watches_validation,
        "the sites take the pilot's layer (set model.layer to that)": config.may_choose_layer,
        "the app holds no trained weights (leave model.start empty)": config.model.start,
        "the app holds no data (leave head.public_data empty)": config.head.public_data,
        "a larger run is only simulated (set privacy.population and privacy.noise_cohort_size "
        "to 0)": private and (privacy.population or privacy.noise_cohort_size),
        "absences are real there, and need no simulating (set client.dropout=0)": (
            config.client.dropout
        ),
    }
    return [text for text, applies in rules.items() if applies]


def _is_local(place: str) -> bool:
    return place.startswith(".") or Path(place).is_absolute()
