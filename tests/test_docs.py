import re
import runpy

import helpers
from fedjax_dp.config.loading import named_configs
from fedjax_dp.config.schema import SETTINGS

PAGES = [helpers.ROOT / "README.md", *sorted((helpers.ROOT / "docs").glob("*.md"))]


def test_the_config_reference_matches_the_code():
    text = (helpers.ROOT / "docs/configs.md").read_text()
    table = runpy.run_path(helpers.ROOT / "docs/settings_table.py")["table"]()
    assert text.endswith(table), "Run: python docs/settings_table.py"
    assert all(f"| `{name}` |" in text for name in named_configs())


def test_links_lead_somewhere_and_flags_exist():
    for page in PAGES:
        text = page.read_text()
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / target).exists(), (page.name, target)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
            headings = re.findall(
                r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text()
            )
            assert anchor in [h.lower().replace(" ", "-") for h in headings], (page.name, anchor)
        assert set(re.findall(r"--config\.([a-z_.]+)=", text)) <= set(SETTINGS), page.name
