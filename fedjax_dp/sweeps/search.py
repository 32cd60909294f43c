"""`sweep.trials`: a random search whose epsilon includes the choice of settings.

    release/model.safetensors   the best model, with the search's guarantee. Only this is covered.
    trials/                     a sweep folder of the runs that were drawn
    sweep.json, results.csv, report.html, ...   as for a grid, but of the best run alone

The guarantee is Theorem 6 of Papernot and Steinke (arXiv 2110.03620). It needs the number of runs
and the losers to stay secret, so nothing outside `trials` shows them.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from dp_accounting.rdp import rdp_privacy_accountant as rdp

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import Config, non_default
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.guarantee import Guarantee, Search
from fedjax_dp.privacy import accounting, composition, randomness
from fedjax_dp.reporting import results
from fedjax_dp.run.claim import require_separate_validation, validates_anonymously
from fedjax_dp.storage import export, migrate, runs
from fedjax_dp.storage.rundir import RunDir
from fedjax_dp.storage.runs import RELEASE, TRIALS
from fedjax_dp.sweeps import grid as grids
from fedjax_dp.sweeps.folder import SweepFolder, copy_model
from fedjax_dp.sweeps.grid import Axes, Point

_PATH_KEYS = ("algorithm", "model.backbone", "model.weights", "model.start", "head.public_data")
_SEED_KEYS = ("seed", "privacy.secret_seed")
_ORDERS = np.array([1.25, 1.5, 1.75, *np.arange(2, 6, 0.25), *range(6, 33), 48, 64, 128, 512])


def check(base: Config, axes: Axes) -> None:
    if base.sweep.refit or grids.private_rates(base):
        raise InputError(
            "sweep.trials does not account for sweep.refit or sweep.private_rates. Turn them off."
        )
    if varied := [key for key in axes if key.startswith((*_SEED_KEYS, "data.", "score"))]:
        raise InputError(
            "Under sweep.trials, all runs have the same users, the same score and a seed of their "
            f"own. Take {some(varied)} out of the grid."
        )


def search(folder: SweepFolder, candidates: list[Point], skipped: list[str], wait: bool) -> bool:
    """Runs the search, and returns whether it has a model to report on."""
    base, mean = folder.base, folder.base.sweep.trials
    if (index := runs.read_index(folder.root))["search"] and migrate.began_earlier(index):
        return _has_earlier_model(folder, index)
    search_guarantee(folder.guarantees(candidates, chooses=True), mean)  # It may refuse.
    data = folder.data(candidates[0])
    require_separate_validation(data, "sweep.trials")
    folder.begin(
        files.digest([mean, *(non_default(folder.config(p).defining()) for p in candidates)])
    )
    terms = search_guarantee(folder.guarantees(candidates, chooses=True), mean)  # The stored count.
    terms = dataclasses.replace(terms, anonymous_validation=validates_anonymously(data.dataset))
    log.info("The search has %s.", terms.terms)
    for line in terms.caveats:
        log.warning("%s", line)
    if base.secret:  # Each run's `seed` then picks a secret of its own.
        candidates = [point | {"privacy.secret_seed": True} for point in candidates]
    drawn = draw(folder.secret or base.seed or 0, candidates, mean)
    if not drawn:
        return _end_without_a_model(
            folder,
            "The search drew no run, so it releases nothing. Try again in a new --workdir, with "
            "another seed if you gave one: the epsilon allows for that.",
        )
    if not folder.train(drawn, wait, compared=True):
        return False
    folder.finish(drawn)
    finished = [run for run in folder.load(drawn) if run.summary]
    if not finished:
        return _end_without_a_model(folder, "Every run diverged, so the search releases nothing.")
    # The theorem needs one fixed order, whichever runs were drawn. Seeds break its ties.
    finished.sort(key=lambda run: (run.settings["seed"] or 0, run.path), reverse=True)
    personal, score = results.varies_personalization(candidates), results.shared_score(finished)
    groups = [
        results.SeedGroup([r], score, personal and "personalized" in r.summary) for r in finished
    ]
    best = results.best(groups).runs[0]
    point = next(point for point in drawn if folder.place(point) == best.path)
    claim = _best_guarantee(best.guarantee, terms, mean, point)
    with folder.lock():
        if not export.is_intact(folder.root / RELEASE / export.NAME):
            copy_model(best.path, files.private_dir(folder.root / RELEASE), claim)
        for run in finished:
            lost = dataclasses.replace(run.guarantee.as_approximate(), search=Search())
            copy_model(run.path, run.path, claim if run is best else lost)
        privacy = claim.to_json() | {"chosen": False}  # Readers lay it over the run's own.
        member = {"settings": point, "tuned_without": None, "privacy": privacy}
        runs.write_index(folder.root, {f"{TRIALS}/{best.path.name}": member}, skipped=skipped)
    return True


def draw(seed: int, candidates: list[Point], mean: int) -> list[Point]:
    """Draws a Poisson number of candidates with replacement, each with a seed of its own."""
    drawn = []
    for index in range(randomness.generator(seed, "trials").poisson(mean, 1)[0]):
        # One generator for each, so that the best run's seed says nothing of the others.
        rng = randomness.generator(seed, "trial", index)
        drawn.append(candidates[rng.integers(len(candidates))] | {"seed": int(rng.integers(2**53))})
    return drawn


def search_guarantee(candidates: Sequence[Guarantee], trials: int) -> Guarantee:
    """Computes the search's guarantee from each candidate's own, with their count outside it.

    dp-accounting's `RepeatAndSelectDpEvent` takes one candidate, and here the worst may be another
    at each Renyi order, so the theorem is applied to the curves themselves.
    """
    if any(claim.earlier for claim in candidates):
        raise InputError(
            "sweep.trials does not account for model.start. Set sweep.trials=0, or, if the start's "
            "users need no protection, model.start_is_public."
        )
    labels = {claim.label for claim in candidates}
    if labels & {"none", "simulated"}:
        raise InputError(
            "sweep.trials accounts for a model that you will release, and a candidate has no "
            "privacy or a simulated one. Give each a finite epsilon of its own, or set "
            "sweep.trials=0."
        )
    if any(claim.trust != "central" for claim in candidates):
        raise InputError(
            "sweep.trials needs a server that keeps the losing runs secret. Set "
            "privacy.trust=central, or sweep.trials=0."
        )
    if len({claim.adjacency for claim in candidates}) > 1:
        raise InputError(
            "The candidates of sweep.trials have no adjacency in common. Use one privacy.sampling."
        )
    # A candidate drawn at random has, at each order, at most the divergence of the worst.
    curves = [
        np.sum([accounting.renyi(release, _ORDERS.tolist()) for release in releases], axis=0)
        for releases in set(map(composition.releases_of, candidates))
    ]
    delta = min(claim.delta for claim in candidates)
    epsilon, _ = rdp.compute_epsilon(_ORDERS, _best_of(np.max(curves, axis=0), trials), delta)
    label = "approximate" if "approximate" in labels else "formal"
    counts, adjacency = composition.of_counts(candidates), candidates[0].adjacency
    return Guarantee(
        float(epsilon) + counts, delta, label, adjacency, "central", count_epsilon=counts
    )


def _best_of(curve: np.ndarray, mean: int) -> np.ndarray:
    """Computes the divergences [orders] of the best of Poisson(mean) runs from those of one.

    Whoever draws zero runs will try again. That raises the chance of every other outcome by one
    factor, which is paid for here as well.
    """
    deltas = [rdp.compute_delta(_ORDERS, curve, math.log1p(1 / (a - 1)))[0] for a in _ORDERS]
    mean_unless_zero = mean / -math.expm1(-mean)
    return curve + mean * np.array(deltas) + math.log(mean_unless_zero) / (_ORDERS - 1)


def _end_without_a_model(folder: SweepFolder, outcome: str) -> bool:
    log.warning("%s", outcome)
    with folder.lock():
        runs.write_index(folder.root, {}, outcome=outcome)
    return False


def _has_earlier_model(folder: SweepFolder, index: Json) -> bool:
    """Only reports a search of an earlier release. A new draw would release a second model."""
    if index["outcome"]:
        log.warning("%s", index["outcome"])
        return False
    if not index["members"]:
        raise migrate.cannot_resume(folder.root, "its runs would be drawn and planned differently")
    ((name, member),) = index["members"].items()
    best = RunDir(folder.root / name)
    config = migrate.config_to_resume(folder.config(member["settings"]), best.record)
    best.require_same("settings", config.defining())
    return True


def _best_guarantee(best: Guarantee, terms: Guarantee, trials: int, point: Point) -> Guarantee:
    """Returns the search's guarantee, with the facts of its best run.

    It has no `stages` of its own, from which an accountant would find too low an epsilon.
    """
    settings = {
        key: Path(str(value)).name if key in _PATH_KEYS else value
        for key, value in point.items()
        if key not in _SEED_KEYS
    }
    best = dataclasses.replace(best, chosen=False)
    return dataclasses.replace(
        best,
        epsilon=terms.epsilon,
        delta=terms.delta,
        label=terms.label,
        count_epsilon=terms.count_epsilon,
        anonymous_validation=terms.anonymous_validation,
        noise_multiplier=None,
        noise_on_mean=None,
        stages=(),
        search=Search(trials, settings, best),
    )
