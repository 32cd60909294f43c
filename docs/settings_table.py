"""Writes the table of settings at the end of configs.md: python docs/settings_table.py"""

import json
from pathlib import Path

from fedjax_dp.config.schema import SETTINGS


def table() -> str:
    rows = [("Key", "Default", "Values", "Meaning"), ("---", "---", "---", "---")]
    for key, setting in SETTINGS.items():
        default = json.dumps(setting.default).strip('"').replace("|", r"\|")
        shown = "" if setting.default in (None, "") else f"`{default}`"
        rows.append((f"`{key}`", shown, setting.rule.text(), setting.meaning))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    page = Path(__file__).with_name("configs.md")
    page.write_text(page.read_text().partition("| Key | Default |")[0] + table())
