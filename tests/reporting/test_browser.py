"""Reports as Chromium lays them out, on a desktop and on a phone. The data is synthetic."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import files

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="There is no chromium on PATH."),
]

WIDTHS = (1200, 375)
NAMES = ["<script>document.title='ran'</script>", "a very long name of a class " * 5, "猫"]
# Measures each frame, and leaves what it finds in the page.
MEASURE = """
const box = (element) => element.getBoundingClientRect();
const common = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
const overlap = (a, b) => common(a, b, "left", "right") > 1 && common(a, b, "top", "bottom") > 4;
const inside = (a, b) =>
  a.left > b.left - 2 && a.right < b.right + 2 && a.top > b.top - 2 && a.bottom < b.bottom + 2;

function measure(frame) {
  const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  const faults = [];
  if (page.documentElement.scrollWidth > frame.clientWidth) faults.push("It scrolls sideways.");
  if (page.title === "ran") faults.push("A class name ran as a script.");
  if (frame.contentWindow.performance.getEntriesByType("resource").length) faults.push("It loads.");
  for (const svg of all("svg")) {
    const texts = [...svg.querySelectorAll("text")];
    texts.forEach((text, i) => {
      const size = parseFloat(getComputedStyle(text).fontSize);
      const scale = box(svg).width / svg.viewBox.baseVal.width;
      if (size * scale < 9) faults.push(`Too small: ${text.textContent}`);
      if (!inside(box(text), box(svg))) faults.push(`Cut off: ${text.textContent}`);
      for (const other of texts.slice(0, i).filter((each) => overlap(box(each), box(text))))
        faults.push(`Overlap: ${text.textContent} and ${other.textContent}`);
    });
  }
  for (const each of all("figcaption, p, td"))
    if (each.scrollWidth > each.clientWidth + 1) faults.push(`Cut off: ${each.textContent}`);
  for (const each of frame.clientWidth > 1000 ? all(".scroll") : [])
    if (each.scrollWidth > each.clientWidth + 1) faults.push(`Too wide: ${each.textContent}`);
  for (const each of all("svg"))
    if (box(each).right > frame.clientWidth) faults.push("A figure does not fit.");
  // Many classes have no matrix.
  const matrix = all(".matrix").map(box)[0] ?? {width: 0, height: 0};
  return {
    faults, figures: all("svg").length, matrix: [matrix.width, matrix.height],
    verdict: box(page.querySelector(".verdict")).bottom,
  };
}

onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(measure);
  document.body.innerHTML = "<pre></pre>";
  document.querySelector("pre").textContent = JSON.stringify(found);
};
"""


def measured(pages, folder):
    """What `MEASURE` finds, for each page and width."""
    cases = [(page, width) for page in pages for width in WIDTHS]
    frames = "".join(
        f'<iframe width={width} height=700 srcdoc="{html.escape(page.read_text())}"></iframe>'
        for page, width in cases
    )
    harness = folder / "harness.html"
    harness.write_text(f'<!doctype html><meta charset="utf-8">{frames}<script>{MEASURE}</script>')
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", harness.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    found = json.loads(html.unescape(re.findall("<pre>(.*?)</pre>", dom)[-1]))
    return dict(zip(cases, found, strict=True))


def with_classes(run, folder, count):
    """A copy of the run whose breakdown has so many classes, half of whose examples are right."""
    summary = files.read_json(shutil.copytree(run, folder) / "summary.json")
    wrong = (np.arange(count) + np.random.default_rng(0).integers(1, count, count)) % count
    cells = [[i, j, 1234] for i in range(count) for j in (i, int(wrong[i]))]
    classes = {f"{NAMES[i % 3]} {i}": {"score": 0.5, "examples": 2468} for i in range(count)}
    summary["breakdown"]["test"] |= {"classes": classes, "confusion": cells}
    files.write_json(folder / "summary.json", summary)
    fedjax_dp.report(folder)
    return folder


def test_nothing_is_cut_off_or_overlaps(head_config, tmp_path):
    arrays = helpers.feature_arrays()
    arrays |= {f"{s}_y": np.array(NAMES)[arrays[f"{s}_y"]] for s in ("train", "test")}
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    config |= {"data.val_clients": 12, "eval_every": 1, "rounds": 3}
    grid = {"privacy.epsilon": [0.5, 0.55, 8, "inf"], "cohort_size": [10, 48], "seed": [0, 1]}
    grid |= {"algorithm": ["fedopt", "closed_form"], "client.learning_rate": [0.0, 0.1]}
    run = fedjax_dp.sweep(config, tmp_path / "sweep", grid)[0]["runs"][0]
    simulated = {"privacy.population": 10**6, "keep": "best", "personalize.epochs": 1}
    fedjax_dp.train(config | simulated, tmp_path / "simulated")
    folders = [tmp_path / "sweep", tmp_path / "simulated"]
    folders += [with_classes(run, tmp_path / str(count), count) for count in (20, 100, 10_000)]

    for case, found in measured([each / "report.html" for each in folders], tmp_path).items():
        assert found["faults"] == [], case
        assert found["figures"] >= 4, case
        assert found["verdict"] < 700, case  # It is on the first screen.
        assert found["matrix"][0] < 1200 and found["matrix"][1] < 900, case
