"""What the steps of a reading share: the settings, the images' index, and the notes they make."""

import csv
import dataclasses
import functools
from pathlib import Path

from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import images, spelling
from fedjax_dp.data.reading import ROLES, flag, objection
from fedjax_dp.data.rgb import Window
from fedjax_dp.errors import InputError, explained
from fedjax_dp.ingest.image_files import ImageIndex

SKIP = "skip"  # In data.split_values and data.label_values, it leaves the rows out.
COLUMN_SETTINGS = ("input_column", "label_column", "client_column")
# The settings that only a table with named columns can use.
TABLE_SETTINGS = (*COLUMN_SETTINGS, "split_column", "split_values", "label_values", "layout")
_LISTS = ("left_out", "warnings", "objections")


class UnsuitedSetting(InputError):
    """The data lacks what `setting`, a field of DataConfig, speaks of."""

    def __init__(self, message: str | InputError, setting: str) -> None:
        super().__init__(str(message))
        self.setting = setting


@dataclasses.dataclass
class Reading:
    """The settings that the steps go by, and their notes, which are kept with the store.

    A step that doubts its result has three choices. It raises an InputError if the data is more
    likely misread than not. It objects if a model should not be released before the user has
    confirmed the reading. It warns if the result is right, but may be a surprise.
    """

    config: DataConfig
    index: ImageIndex
    scratch: Path = Path()  # During a conversion, a folder that lasts until its end.
    described: dict[str, str] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    objections: list[str] = dataclasses.field(default_factory=list)
    classes_from_rows: bool = False  # Whether classes that seem declared were made of the rows.

    @functools.cached_property
    def window(self) -> Window | None:
        return images.window_of(self.config.window, self.config.bit_depth)

    def listed(self, setting: str) -> list[str]:
        """Parses a setting that is a row of CSV, in which a name with a comma is quoted."""
        with explained(f"data.{setting} is not one row of CSV", csv.Error):
            return next(csv.reader([getattr(self.config, setting)], skipinitialspace=True))

    def meanings(self, setting: str) -> dict[str, str]:
        """Parses a setting such as data.split_values, which is "0=train,1=test"."""
        text = getattr(self.config, setting)
        cells = filter(None, self.listed(setting))
        pairs = [[side.strip() for side in cell.rsplit("=", 1)] for cell in cells]
        if any(len(pair) < 2 for pair in pairs):
            raise InputError(f"data.{setting} must be VALUE=MEANING,VALUE=MEANING, not {text!r}.")
        return {spelling.canonical(value): meaning for value, meaning in pairs}

    def refuse_table_settings(self, name: object, *allowed: str) -> None:
        """Refuses the settings that a format with a fixed schema would ignore."""
        for key in TABLE_SETTINGS:
            if getattr(self.config, key) and key not in allowed:
                problem = f"{name} has no columns to choose from. Leave data.{key} empty."
                raise UnsuitedSetting(problem, key)

    def note(self, **descriptions: str) -> None:
        """Says what the `source` and its `format` are, or where one of `ROLES` came from."""
        self.described |= descriptions

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def object_to(self, problem: str, *answers: str, warns: bool = True) -> None:
        """Has a run for release refused, with these flags to paste. An experiment goes on."""
        self.objections.append(objection(problem, *answers))
        if warns:
            self.warn(f"{problem} {' or '.join(answers)}".strip())

    def object_to_users(self, problem: str, *answers: str) -> None:
        """Objects that one person seems to be several users, unless data.user_ids denies it."""
        if self.config.user_ids != "as_given":
            otherwise = "If nobody is in two users, data.user_ids=as_given says so."
            self.object_to(f"{problem} {otherwise}", *answers, flag("user_ids", "as_given"))

    def leave_out(self, what: str, why: str = "") -> None:
        """Notes what is not used. With a reason, it is a warning too."""
        self.left_out.append(what)
        if why:
            self.warn(f"Left out, since {why}: {what}.")

    def notes(self) -> Json:
        """Gives what a store keeps of its conversion."""
        lists = {key: getattr(self, key) for key in _LISTS}
        return {"found": self.described, "classes_from_rows": self.classes_from_rows} | lists

    def account(self, notes: Json) -> Json:
        """Adds a conversion's `notes`. Returns the account that `fedjax-dp data` shows."""
        self.described |= notes["found"]
        self.classes_from_rows |= notes.get("classes_from_rows", False)
        for key in _LISTS:
            setattr(self, key, list(dict.fromkeys(getattr(self, key) + notes[key])))
        lists = {"left_out": self.left_out, "warnings": self.warnings}
        return {"source": "", "format": ""} | ROLES | self.described | lists
