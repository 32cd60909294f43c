"""A guarantee in words. An epsilon is rounded up, and never shown without its terms."""

import decimal
import math

from fedjax_dp.aliases import Json

TERMS = ("epsilon", "delta", "guarantee", "adjacency", "trust")
STATEMENTS = {
    "formal": "The run that was executed has this guarantee.",
    "simulated": "A small cohort was trained with a larger cohort's noise level. This epsilon "
    "belongs to the larger run, and the model that was trained does not have it.",
    "approximate": "Fixed-size cohorts were accounted as if they were Poisson samples, so this "
    "epsilon is not a proven bound.",
    "none": "This run gives no privacy guarantee.",
}
_CHANGES = {
    "add_or_remove": "Adding or removing one user with all of their examples",
    "replace": "Replacing one user's examples with any others",
    "zero_out": "Having one user send nothing in all of their turns",
}
_TRUSTS = {  # Whom an epsilon protects against, briefly and in full.
    "central": (
        "all but the server",
        "It protects against anyone but the server, which is trusted with each user's vector.",
    ),
    "distributed": (
        "the server too, given secure aggregation",
        "It protects against the server too, if that learns only each round's sum and the other "
        "users keep their shares of the noise secret. Secure aggregation was only simulated.",
    ),
    "local": (
        "everyone",
        "It protects against everyone, even one who reads all that a user sends.",
    ),
}
_TOO_LARGE = 10  # Beyond this epsilon, the bound on a guess is all but 100%.


def rounded_up(epsilon: float, digits: int = 4) -> float:
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(repr(epsilon)))


def against(privacy: Json, in_full: bool = False) -> str:
    """Whom the epsilon protects against. Format 1 names no trust, and has only the central kind."""
    return _TRUSTS[privacy.get("trust", "central")][in_full]


def tags(privacy: Json) -> str:
    """An epsilon's terms where there is little room, as in a legend."""
    adjacency, trust = privacy["adjacency"].replace("_", " "), privacy.get("trust", "central")
    return f"{privacy['guarantee']}, {adjacency}, {trust}"


def terms(privacy: Json) -> str:
    """`privacy` is anything with an epsilon, a delta, a guarantee and an adjacency."""
    if privacy["guarantee"] == "none":
        return "epsilon inf (guarantee: none)"
    return (
        f"epsilon {rounded_up(privacy['epsilon']):g} at delta {privacy['delta']:.3g} (guarantee: "
        f"{privacy['guarantee']}; adjacency: {privacy['adjacency'].replace('_', ' ')} one user; "
        f"against: {against(privacy)})"
    )


def one_line(privacy: Json) -> str:
    """`privacy` is a `Plan.summary`, or a search's, which has no one noise multiplier."""
    if privacy["guarantee"] == "none" or "search" in privacy:
        return terms(privacy)
    line = f"{terms(privacy)}, noise multiplier {privacy['noise_multiplier']:.4g}"
    together = privacy.get("composed")
    return f"{line}; with its start, {terms(together)}" if together else line


def in_plain_words(privacy: Json) -> str:
    if "executed" in privacy:
        return f"{privacy['statement']} The run as executed has {one_line(privacy['executed'])}."
    privacy = privacy | privacy.get("composed", {})
    if privacy["guarantee"] != "formal":
        return privacy["statement"]
    epsilon, delta = rounded_up(privacy["epsilon"]), privacy["delta"]
    change = _CHANGES[privacy["adjacency"]]
    if epsilon > _TOO_LARGE:
        meaning = (
            f"{change} may make an outcome over {math.floor(math.exp(_TOO_LARGE)):,} times as "
            "likely, so an epsilon this large rules out very little."
        )
    else:
        factor = math.exp(epsilon)
        right = rounded_up(100 * (factor + delta) / (factor + 1), 5 if epsilon > 4 else 3)
        meaning = (
            f"{change} makes no outcome more than {rounded_up(factor):,g} times as likely, plus "
            f"{delta:.3g}. So whoever has the model and everyone else's data, and guesses at even "
            f"odds whether that was done, is right at most {right:g}% of the time."
        )
    excluded = "this page" + " or for the choice of settings" * ("search" not in privacy)
    scope = f"That holds for the exported model, not for {excluded}."
    return f"{privacy['statement']} {meaning} {against(privacy, in_full=True)} {scope}"


def warnings(privacy: Json) -> list[str]:
    """What could undo a guarantee, in one line each."""
    if privacy["guarantee"] == "none":
        return [privacy["statement"]] if "earlier" in privacy else []
    lines = [privacy["statement"]] if "faults" in privacy else []
    lines += privacy.get("caveats", ())
    if privacy["delta"] >= 1 / privacy.get("population", 1):
        lines.append(
            f"A delta of {privacy['delta']:g} is at least 1/population: it allows exposing a user."
        )
    if not all(run.get("secret_seed", True) for run in privacy.get("earlier", ())):
        lines.append("The start's seed is public, and whoever knows it can remove its noise.")
    if not privacy.get("secret_seed", True):
        lines.append(
            "The seed is public, and whoever knows it can remove the noise: set "
            "privacy.secret_seed for a model that you will release."
        )
    return lines
