"""Runs of format 1, in which one user could move the others. docs/privacy.md has the two faults."""

from collections.abc import Mapping
from typing import Any

_HEAD = "a user's clipping depended on the other users' sizes"
_HELD_OUT = "who was held out depended on the other users"


def faults(settings: Mapping[str, Any]) -> list[str]:
    """Those that may have touched a run of format 1 with these settings, by dotted key."""
    augments = settings["augment.crop"] or settings["augment.flip"] != "none"
    on_features = settings["model.tune"] == "head" and not augments
    algorithm = settings["algorithm"]
    sends_products = algorithm != "custom" if on_features else algorithm not in ("fedopt", "custom")
    holds_out = settings["data.val_clients"] or settings["data.test_clients"]
    return [_HEAD] * sends_products + [_HELD_OUT] * bool(holds_out)


def corrected(privacy: dict[str, Any], found: list[str]) -> dict[str, Any]:
    """The `privacy` part of a summary, without any claim that the faults `found` make void."""
    if not found or privacy["guarantee"] == "none" or "faults" in privacy:
        return privacy
    statement = (
        f"This run has format 1, in which {', and '.join(found)}. Its epsilon is not a proven "
        "bound, and the true one may be many times as large. Train it again in a new folder "
        "before you release the model."
    )
    changes: dict[str, Any] = {"guarantee": "approximate", "statement": statement}
    if "executed" in privacy:
        executed = privacy["executed"]
        if executed["guarantee"] == "formal":
            executed = executed | {"guarantee": "approximate"}
        changes = {"statement": f"{privacy['statement']} {statement}", "executed": executed}
    return privacy | changes | {"faults": found}
