"""Runs of format 1, in which one user could move the others. docs/privacy.md has the two faults."""

from collections.abc import Mapping

from fedjax_dp.aliases import Json, Value

_HEAD = "a user's clipping depended on the other users' sizes"
_HELD_OUT = "who was held out depended on the other users"


def faults(settings: Mapping[str, Value], format_version: int) -> tuple[str, ...]:
    """Those that may have touched a run with these settings, by dotted key."""
    if format_version > 1:
        return ()
    augments = settings["augment.crop"] or settings["augment.flip"] != "none"
    on_features = settings["model.tune"] == "head" and not augments
    algorithm = settings["algorithm"]
    sends_products = algorithm != "custom" if on_features else algorithm not in ("fedopt", "custom")
    holds_out = settings["data.val_clients"] or settings["data.test_clients"]
    return (_HEAD,) * sends_products + (_HELD_OUT,) * bool(holds_out)


def relabelled(claim: Json, found: tuple[str, ...]) -> Json:
    """Anything with a "guarantee", such as a row of metrics, given the faults `found`."""
    void = found and claim["guarantee"] == "formal"
    return claim | {"guarantee": "approximate"} if void else claim


def corrected(privacy: Json, found: tuple[str, ...]) -> Json:
    """The `privacy` part of a summary, without any claim that the faults `found` make void."""
    if not found or privacy["guarantee"] == "none" or "faults" in privacy:
        return privacy
    statement = (
        f"This run has format 1, in which {', and '.join(found)}. Its epsilon is not a proven "
        "bound, and the true one may be many times as large. Train it again in a new folder "
        "before you release the model."
    )
    changes: Json = {"guarantee": "approximate", "statement": statement}
    if "executed" in privacy:
        executed = relabelled(privacy["executed"], found)
        changes = {"statement": f"{privacy['statement']} {statement}", "executed": executed}
    return privacy | changes | {"faults": list(found)}
