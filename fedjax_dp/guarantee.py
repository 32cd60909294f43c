"""A guarantee in words. An epsilon is rounded up, and never shown without its terms."""

import decimal
import math

from fedjax_dp.aliases import Json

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


def rounded_up(epsilon: float, digits: int = 4) -> float:
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(repr(epsilon)))


def one_line(privacy: Json) -> str:
    """`privacy` is a `Plan.summary`."""
    if privacy["guarantee"] == "none":
        return "epsilon inf (guarantee: none)"
    return (
        f"epsilon {rounded_up(privacy['epsilon']):g} at delta {privacy['delta']:.3g} (guarantee: "
        f"{privacy['guarantee']}; adjacency: {privacy['adjacency'].replace('_', ' ')} one user), "
        f"noise multiplier {privacy['noise_multiplier']:.4g}"
    )


def in_plain_words(privacy: Json) -> str:
    if "executed" in privacy:
        return f"{privacy['statement']} The run as executed has {one_line(privacy['executed'])}."
    if privacy["guarantee"] != "formal":
        return privacy["statement"]
    epsilon = rounded_up(privacy["epsilon"])
    factor = f"e^{epsilon:g}" + (f" (about {math.exp(epsilon):,.1f})" if epsilon < 20 else "")
    return (
        f"{privacy['statement']} {_CHANGES[privacy['adjacency']]} multiplies the chance of any "
        f"outcome by at most {factor}, and adds at most {privacy['delta']:.3g} to it. That holds "
        "for the exported model, not for this page or for the choice of settings."
    )


def warnings(privacy: Json) -> list[str]:
    """What could undo a guarantee, in one line each."""
    if privacy["guarantee"] == "none":
        return []
    lines = [privacy["statement"]] if "faults" in privacy else []
    if privacy["delta"] >= 1 / privacy.get("population", 1):
        lines.append(
            f"A delta of {privacy['delta']:g} is at least 1/population: it allows exposing a user."
        )
    if not privacy.get("secret_seed", True):
        lines.append(
            "The seed is public, and whoever knows it can remove the noise: set "
            "privacy.secret_seed for a model that you will release."
        )
    return lines
