"""How often an exported model gives the label that `predict` gives, on enlarged and shrunk images.

    python benchmarks/export_agreement.py RUN_DIR CIFAR100_TEST.parquet [--images=500]

It needs the `parity` extra. The images are used as they are, at 32 px, and scaled up to random odd
sizes above the model's. "usual" is the exported PyTorch model after `F.interpolate`'s default
resizing, which does not antialias. Last come the size and the accuracy of ONNX with `--int8`.
"""

import argparse
import io
import runpy
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import torch
from PIL import Image

import fedjax_dp
from fedjax_dp.aliases import Json


def usual_transform(image: Image.Image, takes: Json) -> torch.Tensor:
    def central(x: torch.Tensor, side: int) -> torch.Tensor:
        top, left = ((length - side) // 2 for length in x.shape[-2:])
        return x[..., top : top + side, left : left + side]

    x = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 255
    x = central(x, min(x.shape[-2:])) if takes["central_square"] else x
    x = torch.nn.functional.interpolate(x, takes["resize"], mode=takes["interpolation"])
    mean, std = (torch.tensor(takes[name])[:, None, None] for name in ("mean", "std"))
    return (central(x[0], takes["crop"]) - mean) / std


def compare(run: str, folder: Path, images: list[Image.Image], takes: Json) -> None:
    paths = [folder / f"{i}.png" for i in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path, compress_level=1)
    expected = np.array([[*row["probabilities"].values()] for row in fedjax_dp.predict(run, paths)])
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    module, transform = runpy.run_path(str(folder / "model.py"))["load"](folder)
    runtimes = {
        "onnx": lambda image: session.run(None, {"images": np.asarray(image)[None]})[0],
        "torch": lambda image: module(transform(image)[None]).softmax(-1),
        "usual": lambda image: module(usual_transform(image, takes)[None]).softmax(-1),
    }
    for name, probabilities in runtimes.items():
        found = np.concatenate([probabilities(image) for image in images])
        same = np.sum(found.argmax(axis=1) == expected.argmax(axis=1))
        gap = np.abs(found - expected).max()
        print(f"  {name}: {same} of {len(images)} labels; probabilities within {gap:.1e}")


def score_8_bits(run: str, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for int8 in (False, True):
        out = folder / f"int8_{int8}"
        fedjax_dp.export(run, format="onnx", out=out, no_guarantee=True, int8=int8)
        session = onnxruntime.InferenceSession(out / "model.onnx")
        found = [session.run(None, {"images": image[None]})[0].argmax() for image in images]
        megabytes = (out / "model.onnx").stat().st_size / 1e6
        print(f"int8={int8}: {megabytes:.1f} MB, accuracy {np.mean(found == labels):.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("parquet")
    parser.add_argument("--images", type=int, default=500)
    arguments = parser.parse_args()
    rng, table = np.random.default_rng(0), pq.read_table(arguments.parquet)
    every = [
        Image.open(io.BytesIO(row["bytes"])).convert("RGB") for row in table["img"].to_pylist()
    ]
    small = [every[i] for i in rng.choice(len(every), arguments.images, replace=False)]
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("onnx", "torch"):
            exported = fedjax_dp.export(arguments.run, format=kind, out=folder, no_guarantee=True)
        takes = exported["input"]
        sizes = rng.integers(takes["resize"] + 1, 4 * takes["resize"], (len(small), 2)) | 1
        large = [image.resize(size) for image, size in zip(small, sizes.tolist(), strict=True)]
        for name, images in (("enlarged", small), ("shrunk", large)):
            print(name)
            compare(arguments.run, Path(folder), images, takes)
        score_8_bits(arguments.run, Path(folder), np.array(every), table["fine_label"].to_numpy())


if __name__ == "__main__":
    main()
