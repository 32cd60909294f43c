"""PyTorch's side of the extractions in `speed.py`. It runs in pfl's virtual environment."""

import os
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from bare_timm import import_timm
from measuring import report
from workloads import ALL_EXTRACTIONS

BATCH_SIZE = 8
MEAN, STD = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def network(backbone: str, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns timm's or transformers' map from images to features, in its fastest layout."""
    if backbone.startswith("timm/"):
        model = import_timm().create_model(f"hf-hub:{backbone}", pretrained=True, num_classes=0)
        return model.eval().to(dtype, memory_format=torch.channels_last)
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", dtype=dtype)
    return lambda images: model(images).pooler_output


def main(name: str, folder: Path) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    dtype = getattr(torch, ALL_EXTRACTIONS[name].dtype)
    model = network(ALL_EXTRACTIONS[name].backbone, dtype)
    images = torch.from_numpy(np.load(folder / "data.npz")["train_x"])

    @torch.inference_mode()
    def extract() -> np.ndarray:
        batches = (((x - MEAN) / STD).permute(0, 3, 1, 2) for x in images.split(BATCH_SIZE))
        return torch.cat([model(x.to(dtype)) for x in batches]).float().numpy()

    np.save(folder / "theirs.npy", extract())
    report()
    while True:
        report(seconds=timeit.timeit(extract, number=1))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
