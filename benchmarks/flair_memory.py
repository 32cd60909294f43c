"""How memory and the store grow with the data, on synthetic JPEGs in FLAIR's raw layout.

    python benchmarks/flair_memory.py [--images 20000 200000]

Conversion and training each run in a process of their own. Training decodes every image, through
a one-layer backbone so that the figure is the memory beyond the model. It has 1,628 labels.
"""

import argparse
import io
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from measuring import flags, run_command
from PIL import Image

SPLITS = ["train"] * 8 + ["val", "test"]


def backbone(weights: str, image_size: int) -> Any:
    import flax.linen as nn
    import jax

    import fedjax_dp

    module = nn.Sequential([lambda x: x.mean(axis=(1, 2)), nn.Dense(16)])
    return fedjax_dp.Backbone(module, module.init(jax.random.key(0), np.zeros((1, 1, 1, 3))))


def generate(folder: Path, count: int, side: int) -> int:
    """Writes the archive and its metadata, and returns the bytes of JPEG."""
    rng, entries, total = np.random.default_rng(0), [], 0
    sizes = np.clip(np.round(rng.lognormal(0.55, 1.75, count)), 1, 512).astype(int)
    with tarfile.open(folder / "small_images-00.tar.gz", "w:gz", compresslevel=1) as archive:
        for image, user in enumerate(np.repeat(np.arange(count), sizes)[:count].tolist()):
            buffer, info = io.BytesIO(), tarfile.TarInfo(f"small_images/{image}.jpg")
            Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).save(buffer, "JPEG")
            info.size = buffer.tell()
            total += info.size
            archive.addfile(info, io.BytesIO(buffer.getvalue()))
            entries.append(
                {
                    "image_id": str(image),
                    "user_id": f"{user}@N00",
                    "partition": SPLITS[user % len(SPLITS)],
                    "labels": [f"coarse {i}" for i in rng.integers(17, size=2)],
                    "fine_grained_labels": [f"fine {i}" for i in rng.integers(1628, size=4)],
                }
            )
    (folder / "labels_and_metadata.json").write_text(json.dumps(entries))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--side", type=int, default=32)
    arguments = parser.parse_args()
    print("| Images | JPEG MB | Store MB | Conversion peak MB | Training peak MB |")
    print("|---" * 5 + "|")
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as scratch:
            data, cache = Path(scratch, "data"), Path(scratch, "cache")
            data.mkdir()
            jpeg = generate(data, count, arguments.side)
            settings = {
                "data.path": data,
                "data.label_column": "fine_grained_labels",
                "model.backbone": f"{__file__}:backbone",
                "model.image_size": arguments.side,
                "augment.flip": "horizontal",  # So that the images are read, not cached features.
                "privacy.sampling": "full",
                "seed": 0,
                "rounds": 1,
                "client.epochs": 1,
            }
            _, converting = run_command(["data", *flags(settings, "flair")], cache)
            stored = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
            train = ["train", *flags(settings, "flair"), f"--workdir={scratch}/run"]
            figures = (jpeg / 1e6, stored / 1e6, converting, run_command(train, cache)[1])
            print(f"| {count:,} | {' | '.join(f'{mb:,.0f}' for mb in figures)} |", flush=True)


if __name__ == "__main__":
    main()
