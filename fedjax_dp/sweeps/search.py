"""`sweep.trials`: a random search whose epsilon includes the choice of settings.

    release/model.safetensors   the best model, with the search's guarantee. Only this is covered.
    trials/                     a sweep folder of the runs that were drawn
    secret_seed                 with privacy.secret_seed: it decides the draw
    sweep.json, results.csv, report.html, ...   as for a grid, but of the best run alone

The guarantee needs the number of runs and the losers to stay secret, so nothing outside `trials`
shows them.
"""

import secrets
from pathlib import Path

from fedjax_dp import files, guarantee
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import Config, non_default
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.privacy import randomness
from fedjax_dp.reporting import pages, results, runs
from fedjax_dp.storage import export
from fedjax_dp.storage.rundir import FORMAT_VERSION, read_secret
from fedjax_dp.sweeps import grid as grids
from fedjax_dp.sweeps.folder import SweepFolder, require_unused
from fedjax_dp.sweeps.grid import Axes, Point
from fedjax_dp.sweeps.selection import search_guarantee

TRIALS, RELEASE = "trials", "release"
_PLACES = ("algorithm", "model.backbone", "model.weights", "model.start", "head.public_data")
_FIXED = ("seed", "privacy.secret_seed", "data.")


def check(base: Config, axes: Axes) -> None:
    if base.sweep.refit or grids.private_rates(base):
        raise InputError(
            "sweep.trials does not account for sweep.refit or sweep.private_rates. Turn them off."
        )
    if varied := [key for key in axes if key.startswith(_FIXED)]:
        raise InputError(
            "Under sweep.trials, all runs have the same users and a seed of their own. Take "
            f"{some(varied)} out of the grid."
        )


def search(
    base: Config, candidates: list[Point], skipped: list[str], trials: SweepFolder, wait: bool
) -> list[Json] | None:
    """The row of the best run, or no row if there is none. None while others are training."""
    folder, claims = trials.path.parent, trials.claims(candidates, chooses=True)
    terms = search_guarantee(claims, base.sweep.trials)
    log.info("The search has %s.", guarantee.terms(terms))
    drawn = draw(_begin(base, candidates, folder), candidates, base.sweep.trials)
    if not drawn:
        log.warning(
            "The search drew no run, so it releases nothing. Try again in a new --workdir, with "
            "another seed unless it is secret: the epsilon allows for that."
        )
        return []
    trials.path.mkdir(mode=0o700, exist_ok=True)
    trials.check(drawn, chooses=True)
    if not trials.train(drawn, wait):
        return None
    trials.list_members([(point, None) for point in drawn])
    finished = [run for run in runs.find_runs([trials.path]) if run.summary]
    if not finished:
        log.warning("Every run of the search diverged, so it releases nothing.")
        return []
    best = max(finished, key=_rank)
    point = next(point for point in drawn if grids.folder_name(point) == best.path.name)
    with files.locked(folder / ".sweep"):
        claim = _winner(best.summary["privacy"], terms, base.sweep.trials, point)
        _save(best.path, folder / RELEASE, claim)
        for run in finished:
            _save(run.path, run.path, claim if run is best else _loser(run.summary["privacy"]))
        member = {"settings": point, "tuned_without": None, "privacy": claim}
        members = {f"{TRIALS}/{best.path.name}": member}
        definition = _definition(base, candidates)
        runs.write_index(folder, members, FORMAT_VERSION, search=definition, skipped=skipped)
        return pages.write_comparison(runs.find_runs([folder]), folder, skipped)


def draw(seed: int, candidates: list[Point], mean: int) -> list[Point]:
    """A Poisson number of candidates, with replacement. Each gets its own noise and cohorts."""
    drawn = []
    for index in range(randomness.generator(seed, "trials").poisson(mean)):
        # One generator for each, so that the best run's seed says nothing of the others.
        rng = randomness.generator(seed, "trial", index)
        drawn.append(candidates[rng.integers(len(candidates))] | {"seed": int(rng.integers(2**53))})
    return drawn


def _rank(run: runs.SavedRun) -> tuple[float, int]:
    """The theorem needs one fixed order of all outcomes, so the run's own seed breaks ties."""
    return run.summary["val"][results.SeedGroup([run]).metric], run.settings["seed"]


def _definition(base: Config, candidates: list[Point]) -> str:
    configs = (grids.member_config(base, point) for point in candidates)
    return files.digest([base.sweep.trials, *(non_default(c.defining()) for c in configs)])


def _begin(base: Config, candidates: list[Point], folder: Path) -> int:
    """Ties the folder to this one search, and returns the seed of its draw."""
    definition, secret = _definition(base, candidates), folder / "secret_seed"
    folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder / ".sweep"):
        if not (folder / runs.INDEX).exists():
            require_unused(folder, TRIALS, RELEASE)
            if base.privacy.secret_seed:
                files.write_atomically(secret, secrets.token_hex(32).encode(), mode=0o600)
            runs.write_index(folder, None, FORMAT_VERSION, search=definition)
        elif runs.index_part(folder, "search") != definition:
            raise InputError(
                f"{folder} holds a different sweep. A search is drawn and accounted once, so its "
                "grid, settings and sweep.trials cannot change. Undo the change, or use a new "
                "--workdir."
            )
    return read_secret(secret) if base.privacy.secret_seed else base.seed


def _winner(own: Json, terms: Json, trials: int, point: Point) -> Json:
    """The search's guarantee, for a run that has `own` alone.

    It has no `stages` of its own, from which an accountant would find too low an epsilon.
    """
    statement = (
        f"This model is the best on validation data of a random number of runs, {trials:,} on "
        "average. Its epsilon includes that choice, while the other runs and their number stay "
        "secret. The validation users are not protected."
    )
    if terms["guarantee"] != "formal":
        statement += f" {guarantee.STATEMENTS[terms['guarantee']]}"
    statement += own["statement"].removeprefix(guarantee.STATEMENTS[own["guarantee"]])
    claim = terms | {key: own[key] for key in ("population", "partition", "secret_seed")}
    settings = {
        key: Path(str(value)).name if key in _PLACES else value
        for key, value in point.items()
        if key != "seed"
    }
    details = {"trials": trials, "settings": settings, "best_run": own}
    return claim | {"statement": statement, "search": details}


def _loser(own: Json) -> Json:
    said = (
        "This run lost a random search. Its epsilon leaves that out, and the search's holds only "
        f"while it stays secret. Use the model in `{RELEASE}`."
    )
    return own | {"guarantee": "approximate", "statement": said, "caveats": [said], "search": {}}


def _save(run: Path, folder: Path, claim: Json) -> None:
    """The run's model, with this guarantee in place of its own."""
    params, description = export.load_model(run / "model.safetensors")
    folder.mkdir(exist_ok=True)
    export.save_model(folder / "model.safetensors", params, description | {"privacy": claim})
