"""Which column of a table holds what, for every format that has named columns."""

from collections.abc import Sequence

from fedjax_dp.errors import InputError, some

# The names that are detected, regardless of case.
_KNOWN_NAMES = {
    "input": ("image", "img", "pixels", "features", "embedding", "x"),
    "label": ("label", "labels", "fine_label", "character", "class", "target", "y"),
    "client": ("client", "client_id", "user", "user_id", "writer", "writer_id"),
    "coarse": ("coarse_label",),
    "split": ("split", "partition"),
}


def find_column(
    role: str,
    names: Sequence[str],
    table: object,
    chosen: str = "",
    fitting: Sequence[str] = (),
    required: bool | None = None,
) -> str | None:
    """The column for `role`: the user's choice, else a known name, else one of a fitting type.

    None if there is none and it is not `required`, which inputs, labels and choices are by default.
    """
    if required is None:
        required = bool(chosen) or role in ("input", "label")
    wanted = (plain(chosen),) if chosen else _KNOWN_NAMES[role]
    found = [chosen] if chosen and chosen in names else [n for n in names if plain(n) in wanted]
    if not found and not chosen:
        found = list(fitting)
    if len(found) == 1:
        return found[0]
    if not found and not required:
        return None
    if found:
        problem = f"{some(map(repr, found))} could each be the {role} column"
    else:
        missing = repr(chosen) if chosen else role
        problem = f"there is no {missing} column among {some(map(repr, names), 20)}"
    fix = "Remove one."
    if role in ("input", "label", "client"):
        fix = f"Name it with data.{role}_column (for evaluate, --{role}_column)."
    raise InputError(f"{table}: {problem}. {fix}")


def plain(name: str) -> str:
    """A column's name without its case and spacing."""
    return "_".join(name.lower().replace("-", " ").split())
