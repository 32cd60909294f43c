"""What it would cost to release all the runs of a comparison, where one run's epsilon is shown."""

from collections.abc import Sequence

from fedjax_dp import files, guarantee
from fedjax_dp.aliases import Json
from fedjax_dp.privacy.composition import composed
from fedjax_dp.reporting.runs import SavedRun


def columns(finished: Sequence[SavedRun]) -> Json:
    """`all_runs_epsilon` and `private_runs_epsilon`, each with its terms.

    They are None where there is no such run, and beside a random search, whose runs are secret.
    """
    if any("search" in run.summary["privacy"] for run in finished):
        finished = []
    private = [run for run in finished if _executed(run)["guarantee"] != "none"]
    costs = {"all_runs": _together(finished), "private_runs": _together(private)}
    return {
        f"{name}_{term}": cost.get(term) for name, cost in costs.items() for term in guarantee.TERMS
    }


def in_words(records: Sequence[Json]) -> str:
    """From the rows of results.csv. A single run has nothing to add to its own epsilon."""
    everything, private = (
        {term: records[0][f"{name}_{term}"] for term in guarantee.TERMS}
        for name in ("all_runs", "private_runs")
    )
    count = sum(record["seeds"] for record in records)
    if count < 2 or not private["guarantee"]:
        return ""
    simulated = any(record["guarantee"] == "simulated" for record in records)
    start = f"Releasing all {count:,} finished runs{', as they were executed,' * simulated} would"
    if everything["guarantee"] == "none":
        return (
            f"{start} give no privacy, since some have none. The private ones together would cost "
            f"{guarantee.terms(private)}."
        )
    return f"{start} cost {guarantee.terms(everything)}."


def _executed(run: SavedRun) -> Json:
    return run.summary["privacy"].get("executed", run.summary["privacy"])


def _together(runs: Sequence[SavedRun]) -> Json:
    """With the runs that they started from, each once, and by what drew their cohorts.

    That is a run's seed and the model that it started from. The seed of a start that is not among
    `runs` is unknown, so it may have drawn the cohorts of any run that started where it did.
    """
    starts: dict[str, tuple[Json, str]] = {}  # By their models' digests.
    for earlier in (run.summary["privacy"].get("earlier", []) for run in runs):
        starts |= {each["model"]: (each, _origin(earlier[:i])) for i, each in enumerate(earlier)}
    for run in runs if starts else ():
        starts.pop(files.file_digest(run.path / "model.safetensors"), None)
    if len(runs) + len(starts) < 2:
        return {"trust": "central"} | _executed(runs[0]) if runs else {}
    unknown = {origin for claim, origin in starts.values() if not claim.get("secret_seed")}
    draws = [(claim, origin, 0) for claim, origin in starts.values()]
    for run in runs:
        claim = run.summary["privacy"]
        origin = _origin(claim.get("earlier", []))
        draws.append((claim, origin, 0 if origin in unknown else run.settings["seed"]))
    seeds = [None if claim.get("secret_seed") else (origin, seed) for claim, origin, seed in draws]
    return composed([claim for claim, _, _ in draws], seeds)


def _origin(earlier: Sequence[Json]) -> str:
    return earlier[-1]["model"] if earlier else ""
