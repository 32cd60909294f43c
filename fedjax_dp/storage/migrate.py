"""All that knows of older formats. What is read passes through here, and comes out in today's.

Nothing here writes a file. A `record` is the content of a run's run.json, or the description in a
model file that has no run folder, and so no "settings". CHANGELOG.md describes the faults.
"""

import bisect
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import Config
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.guarantee import DAMAGE, STAGE_KEYS, Guarantee
from fedjax_dp.privacy import composition

if TYPE_CHECKING:
    from fedjax_dp.storage.rundir import RunDir

FORMAT_VERSION = 4  # Of run folders, model files, sweep.json and audit.json.

_RECORD_KEYS = ("settings", "contents", "noise_multipliers", "placement", "layouts")
_OLD_DEFAULTS = {
    "seed": 0,
    "privacy.secret_seed": False,
    "privacy.paper_delta": True,
    "model.layer": "last",
}
_WHITENED = {"whitened": "head", "closed_form": "class_statistics"}  # With their head's stage.
_ADJACENCIES = {"local": "replace", "distributed": "zero_out"}  # By trust, or else by sampling.
_ADJACENCIES |= {"fixed": "replace", "min_separation": "zero_out"}

_CLIPPING_FAULT = "a user's clipping depended on the other users' sizes (format 1)"
_HELD_OUT_FAULT = "who was held out depended on the other users (format 1)"
_UNKNOWN_FAULT = "one user may have moved the others (format 1; only its run folder can tell)"
_ROUNDING_FAULT = "local SGD could amplify rounding that followed the other users' sizes"
_CHOICE_FAULT = "training users with rows in the validation split could choose the model unnoised"
_GENERATOR_FAULT = "a secret seed's noise came from a generator that is not cryptographic"
_LATTICE_FAULT = "the float32 noise in a site's messages could show the sum under it"

_ONE_GRADIENT_STAGES = {"mean", "covariance", "head", "class_statistics"}
_BUILT_IN_KEYS = {  # Of a stage in formats 1 and 2. Any other is from a user's own aggregator.
    *("name", "share", "sampling", "sampling_rate", "rounds", "cohort_size", "noise_multiplier"),
    *("applied_noise_multiplier", "blt", "skellam", "dropout", "fewest_arrivals"),
    *("min_separation", "max_participations"),
}

# The files.


def read_versioned(path: Path, keys: tuple[str, ...]) -> Json:
    """Reads a JSON file of this or an older format, which must have these keys."""
    content = files.read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise InputError(f"{path} was not written by fedjax_dp. Choose another --workdir.")
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} has the format {content['format_version']}. Upgrade fedjax_dp.")
    if missing := [key for key in keys if key not in content]:
        raise InputError(f"{path} is damaged: it lacks {some(missing)}.")
    return content


def read_record(path: Path, keys: tuple[str, ...] = _RECORD_KEYS) -> Json:
    """Reads run.json or audit.json. "began_in" is the format in which the run was begun."""
    with explained(f"{path} is damaged", *DAMAGE, cause=repr):
        content = read_versioned(path, keys)
        if is_older(content) and "settings" in content:
            content["compared"] = _was_compared(path.parent, content)
        return record(content)


def _was_compared(run: Path, content: Json) -> bool:
    """Says whether a grid may have chosen this run, which earlier releases did not note in it."""
    index = run.with_name("sweep.json")
    if not index.exists() or run.parent.name == "trials":  # A search's epsilon has its choice.
        return False
    refit = (files.read_json(index).get("members") or {}).get(run.name, {}).get("tuned_without")
    validates = "the val data" in content["contents"] or content["settings"]["data.val_clients"]
    return bool(refit or validates)


def record(content: Json) -> Json:
    content = {"began_in": content["format_version"], "unread": [], "code": {}} | content
    if "settings" not in content:
        return content
    old_defaults = _OLD_DEFAULTS if began_earlier(content) else {}
    content.get("contents", {}).pop("the method", None)  # It told format 2's heads from later ones.
    content["settings"] = settings = Config().defining() | old_defaults | content["settings"]
    if content["format_version"] == 1 and _is_whitened_head(settings):
        content["unread"] = ["privacy.clip", "privacy.clip_learning_rate", "privacy.clip_quantile"]
    if "privacy" in content and is_older(content):
        content["privacy"] = guarantee(content["privacy"], content).to_json()
    return content


def config(content: Json) -> Json:
    """Upgrades config.json with the settings that have been added since, at their defaults."""
    tree = dataclasses.asdict(Config())
    tree["privacy"]["paper_delta"], tree["model"]["layer"] = True, "last"
    for name, value in content.items():
        tree[name] = tree[name] | value if isinstance(value, dict) else value
    return tree


def summary(content: Json, run_record: Json) -> Json:
    """Upgrades summary.json. Format 1 always kept the last round, and had no breakdown."""
    claim = guarantee(content["privacy"], run_record)
    missing = {"kept_round": claim.rounds, "breakdown": {}}
    return content | missing | content | {"privacy": claim.to_json()}


def row(content: Json, run_record: Json) -> Json:
    """Upgrades a row of metrics.jsonl."""
    content = content | {"trust": content.get("trust", "central")}
    if content["guarantee"] == "formal" and _faults(run_record):
        content["guarantee"] = "approximate"
    return content


def description(content: Json, run_record: Json) -> Json:
    """Upgrades a model file's description. Its run's record, if any, tells best of its faults."""
    if not is_older(content):
        return content
    upgraded = content | {"format_version": FORMAT_VERSION}
    upgraded.setdefault("inputs", {"bit_depth": upgraded.pop("bit_depth", 0)})
    if content["format_version"] <= 2 and content["model"].get("tune") == "head":
        upgraded["model"] = content["model"] | {"dtype": "float32"}  # As its features were.
    if "privacy" in content:
        same_run = run_record.get("format_version") == content["format_version"]
        claim = guarantee(content["privacy"], run_record if same_run else content)
        upgraded["privacy"] = claim.to_json()
    return upgraded


def read_index(path: Path) -> Json:
    """Reads sweep.json. "began_in" is the format in which the sweep was begun."""
    content = read_versioned(path, ("members",))
    content.setdefault("began_in", content["format_version"])
    is_empty = not path.with_name("trials").exists()
    if content["format_version"] <= 2 and "search" in content and is_empty:
        content["outcome"] = "The search drew no run, or was stopped before it began one."
    with explained(f"{path} is damaged", *DAMAGE, cause=repr):
        for name, member in (content["members"] or {}).items():
            if "privacy" in member and is_older(content):  # That of a random search.
                run = path.parent / name / "run.json"
                run_record = read_record(run) if run.exists() else content
                member["privacy"] = guarantee(member["privacy"], run_record).to_json()
    return content


def checkpoint(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Upgrades a checkpoint's arrays. Format 1 did not count the work of its rounds."""
    return {"work": np.zeros(6)} | arrays


def comparable(contents: Json, run_record: Json) -> Json:
    """Leaves out the digests that the run's format did not take."""
    lacking = ("the classes", "the user ids") if run_record["format_version"] == 1 else ()
    return {name: digest for name, digest in contents.items() if name not in lacking}


# Going on.


def began_earlier(content: Json) -> bool:
    """Says whether an earlier release began the run of this record, or the sweep of this index."""
    return content.get("began_in", FORMAT_VERSION) < FORMAT_VERSION


def config_to_resume(config: Config, run_record: Json) -> Config:
    """Takes an older run's own value of each setting that is left to a default that has changed."""
    if not began_earlier(run_record):
        return config
    given, defaults = config.flat(), Config().flat()
    left_out = [key for key in _OLD_DEFAULTS if given[key] == defaults[key]]
    return config.changed({key: run_record["settings"][key] for key in left_out})


def require_resumable(folder: "RunDir") -> None:
    """Refuses a stopped run that today's code cannot finish with the guarantee that it states."""
    is_stopped = folder.record and is_older(folder.record) and not folder.finished
    if is_stopped and (reasons := _obstacles(folder.record)):
        raise cannot_resume(folder.path, "; ".join(reasons))


def cannot_resume(path: Path, reason: str) -> InputError:
    message = f"The run in {path} is from an earlier release and cannot go on: {reason}. Nothing "
    message += "in the folder was changed. Train in a new --workdir."
    if any(path.glob("checkpoints/[0-9]*")):
        message += f" To start from its last checkpoint there, add --config.model.start={path}"
    return InputError(message)


def _obstacles(run_record: Json) -> list[str]:
    version, settings = run_record["format_version"], run_record["settings"]
    reasons = []
    if _is_private(settings):
        if faults := _faults(run_record):
            reasons.append(f"its epsilon may not hold, since {', and '.join(faults)}")
        same_turns = version == 3 and settings["privacy.secret_seed"]
        if settings["privacy.sampling"] == "min_separation" and not same_turns:
            reasons.append("its users would take their turns in another order, and so too often")
    elif version == 1 and _holds_out_users(settings):
        reasons.append("other users would be held out")
    if version <= 2 and settings["algorithm"] in _WHITENED:
        reasons.append(f"the stages of {settings['algorithm']} have changed")
    return reasons


# The guarantee.


def guarantee(claim: Json, run_record: Json) -> Guarantee:
    """Parses a stored guarantee, and adds its format's faults. Damage raises `guarantee.DAMAGE`."""
    if run_record["format_version"] > 2:
        return _with_faults(Guarantee.from_json(claim), run_record)
    parsed = Guarantee.from_json(_with_new_keys(claim))
    stages = (claim.get("search") or {}).get("best_run", claim)["stages"]
    if all("aggregator" in stage for stage in stages):  # A later release finished the run.
        return _with_faults(parsed, run_record)
    earlier = tuple(guarantee(run, {"format_version": 2}) for run in claim.get("earlier", ()))
    parsed = dataclasses.replace(parsed, earlier=earlier)
    if parsed.composed:
        regrouped = parsed.partition != "natural" or earlier[-1].partition != "natural"
        void = regrouped or any(run.faults for run in earlier)
        composed = parsed.composed.as_approximate() if void else parsed.composed
        parsed = dataclasses.replace(parsed, regrouped=regrouped, composed=composed)
    if "settings" not in run_record and not parsed.faults:
        parsed = _marked(parsed, _possible_faults(parsed, run_record["format_version"]))
    return _with_faults(parsed, run_record)


def _with_faults(claim: Guarantee, run_record: Json) -> Guarantee:
    """Adds the faults that may have touched the run with this record."""
    faults = _faults(run_record, searched=claim.search is not None)
    if run_record["format_version"] <= 2 and claim.secret_seed:
        faults.append(_GENERATOR_FAULT)
    if run_record.get("compared") and claim.private:
        claim = dataclasses.replace(claim, chosen=True)
    return _marked(claim, faults)


def _is_private(settings: Json) -> bool:
    given_noise = settings["privacy.noise_multiplier"] is not None
    return given_noise or math.isfinite(float(settings["privacy.epsilon"]))


def _faults(run_record: Json, searched: bool = False) -> list[str]:
    version, claim = run_record["format_version"], run_record.get("privacy", {})
    if version == 3 and claim.get("at_sites") and claim["trust"] == "silo":
        return [_LATTICE_FAULT]
    if version > 2 or "settings" not in run_record:
        return []
    settings, faults = run_record["settings"], []
    algorithm = settings["algorithm"]
    if version == 1:
        augments = settings["augment.crop"] or settings["augment.flip"] != "none"
        on_features = settings["model.tune"] == "head" and not augments
        if algorithm != "custom" and (on_features or algorithm != "fedopt"):
            faults.append(_CLIPPING_FAULT)
        if _holds_out_users(settings):
            faults.append(_HELD_OUT_FAULT)
    one_batch = settings["client.max_examples"] <= settings["client.batch_size"]
    one_step = algorithm != "custom" and settings["client.epochs"] == 1 and one_batch
    if not one_step and not _is_whitened_head(settings):
        faults.append(_ROUNDING_FAULT)
    chose = searched or settings["keep"] == "best" or settings["patience"]
    if chose and not settings["data.val_clients"] and settings["data.partition"] == "natural":
        faults.append(_CHOICE_FAULT)
    if settings["privacy.secret_seed"]:
        faults.append(_GENERATOR_FAULT)
    return faults


def _possible_faults(claim: Guarantee, version: int) -> list[str]:
    """Lists every fault that a model file of format 1 or 2 could have, without its run folder."""
    faults = [_UNKNOWN_FAULT] if version == 1 else []
    run = (claim.search and claim.search.best_run) or claim
    if any(stage["name"] not in _ONE_GRADIENT_STAGES for stage in run.stages):
        faults.append(_ROUNDING_FAULT)
    chose = claim.watched_validation or claim.search is not None
    if chose and claim.partition in (None, "natural"):
        faults.append(_CHOICE_FAULT)
    return faults


def _marked(claim: Guarantee, faults: list[str]) -> Guarantee:
    if not faults or not claim.private:
        return claim
    search = claim.search
    if search and search.best_run:
        search = search._replace(best_run=_marked(search.best_run, faults))
    all_faults = tuple(dict.fromkeys([*claim.faults, *faults]))
    return dataclasses.replace(claim.as_approximate(), faults=all_faults, search=search)


def _with_new_keys(claim: Json) -> Json:
    """Adds the keys that formats 1 and 2 lack. They had some facts only in words, or not at all."""
    claim = {"trust": "central"} | claim
    claim |= {key: _with_new_keys(claim[key]) for key in claim.keys() & {"executed", "composed"}}
    if "executed" in claim:
        claim["executed"].setdefault("population", claim["population"])
    claim["earlier"] = [_with_new_keys(run) for run in claim.get("earlier", ())]
    claim["stages"] = [
        {"aggregator": _aggregator(stage, claim["trust"])} | stage
        for stage in claim.get("stages", ())
    ]
    names = {stage["name"] for stage in claim["stages"]}
    facts = {
        "public_start": "declared public" in claim.get("statement", ""),
        "public_data": "mean" in names and "covariance" not in names,
    }
    if claim.get("search"):
        best_run = _with_new_keys(claim["search"]["best_run"])
        claim["search"] = claim["search"] | {"best_run": best_run}
        facts = {key: best_run.get(key, False) for key in (*facts, "watched_validation")}
    return facts | claim


def _aggregator(stage: Json, trust: str) -> str:
    if stage.keys() - _BUILT_IN_KEYS:
        return "unnamed"
    if trust != "central":
        return trust
    return "blt" if "blt" in stage else "independent"


# Formats 1 and 2 stored no guarantee until a run had finished.


def rebuilt_guarantee(run_record: Json, rows: list[Json], start: Guarantee | None) -> Guarantee:
    """Rebuilds what all planned rounds cost as they were executed, and never understates it.

    The number of users was not stored. It follows from a default delta, or else it is the least
    that keeps the run within the epsilon for which its noise was found. Failing both, it is the
    largest cohort.

    Args:
        run_record, rows: the run's record and metrics.
        start: the guarantee of its `model.start`, with that model's digest, unless it is public.
    """
    settings = run_record["settings"]
    given_delta = settings["privacy.delta"]
    delta = rows[0]["delta"] if rows else given_delta or 1e-5
    users = max([1, *(entry["unprotected"]["cohort_size"] for entry in rows)])
    if rows and not given_delta and not settings["privacy.population"]:
        users = round(delta ** (-1 / 1.1))
    elif given_delta and not _simulates(settings) and settings["privacy.noise_multiplier"] is None:
        budget = float(settings["privacy.epsilon"])
        users = bisect.bisect_left(
            range(10**8),
            True,
            users,
            key=lambda n: _rebuilt(run_record, n, delta).epsilon <= budget,
        )
    claim = _with_faults(_rebuilt(run_record, users, delta), run_record)
    if start is None:
        return dataclasses.replace(claim, public_start=settings["model.start_is_public"])
    earlier = (*start.earlier, dataclasses.replace(start, earlier=(), composed=None))
    regrouped = claim.partition != "natural" or start.partition != "natural"
    return dataclasses.replace(claim, earlier=earlier, regrouped=regrouped)


def _rebuilt(run_record: Json, users: int, delta: float) -> Guarantee:
    settings = run_record["settings"]
    trust, sampling = settings["privacy.trust"], settings["privacy.sampling"]
    claim = Guarantee(
        math.inf,
        delta,
        "approximate" if sampling == "fixed_as_poisson" else "formal",
        _ADJACENCIES.get(trust) or _ADJACENCIES.get(sampling, "add_or_remove"),
        trust,
        population=users,
        noise_multiplier=run_record["noise_multipliers"][-1],
        stages=_rebuilt_stages(run_record, users),
        secret_seed=settings["privacy.secret_seed"],
        partition=settings["data.partition"],
        watched_validation=settings["keep"] == "best" or settings["patience"] > 0,
        public_data="the public data" in run_record["contents"],
    )
    if not _is_private(settings) or not all(run_record["noise_multipliers"]):
        return dataclasses.replace(claim, label="none")
    return dataclasses.replace(claim, epsilon=composition.composed([claim], [None]).epsilon)


def _rebuilt_stages(run_record: Json, users: int) -> tuple[Json, ...]:
    settings, count = run_record["settings"], len(run_record["rounds"])
    names = [settings["algorithm"]]
    if head := _WHITENED.get(settings["algorithm"]):
        last = [head] if settings["model.tune"] == "head" else [head, "fedopt"]
        names = (["mean", "covariance"][: max(0, count - len(last))] + last)[-count:]
    aggregator, details = settings["privacy.trust"], dict[str, Json]()
    if aggregator == "central":
        aggregator = settings["privacy.noise"]
    if aggregator == "blt":
        decay, scale = run_record["correlation"] or ([], [])
        details = {"blt": {"decay": decay, "scale": scale}}
    stages = []
    noise = run_record["noise_multipliers"]
    for name, rounds, z in zip(names, run_record["rounds"], noise, strict=True):
        sampling, planned = settings["privacy.sampling"], settings["cohort_size"]
        if name in _ONE_GRADIENT_STAGES:
            planned = settings["head.cohort_size"]
            sampling = "poisson" if planned else "full"
        if sampling == "full":
            planned = settings["privacy.population"] or users
        size = min(planned, users)
        applied = z
        if _simulates(settings):  # Its mean then had the noise of a larger cohort's mean.
            applied *= size / (settings["privacy.noise_cohort_size"] or planned)
        values = name, 1 / count, sampling, size / users, rounds, z, size, applied, aggregator
        stages.append(dict(zip(STAGE_KEYS, values, strict=True)) | details)
    return tuple(stages)


def is_older(content: Json) -> bool:
    return content["format_version"] < FORMAT_VERSION


def _is_whitened_head(settings: Json) -> bool:
    return settings["algorithm"] in _WHITENED and settings["model.tune"] == "head"


def _holds_out_users(settings: Json) -> bool:
    return bool(settings["data.val_clients"] or settings["data.test_clients"])


def _simulates(settings: Json) -> bool:
    return bool(settings["privacy.population"] or settings["privacy.noise_cohort_size"])
