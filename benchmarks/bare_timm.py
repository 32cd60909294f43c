"""Imports timm without torchvision, whose wheels each fit one build of PyTorch alone.

Install it with `pip install --no-deps timm`. Its data loaders need torchvision, but its networks
only ask whether a layer is torchvision's FrozenBatchNorm2d.
"""

import importlib
import sys
from typing import Any
from unittest import mock

_PARTS = ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional")


def import_timm() -> Any:
    import torch

    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("Unused", (torch.nn.Module,), {}))
    absent = [f"torchvision{part}" for part in _PARTS if f"torchvision{part}" not in sys.modules]
    sys.modules.update(dict.fromkeys(absent, stand_in))
    try:
        return importlib.import_module("timm")
    finally:  # transformers would take the stand-in for the real thing.
        for name in absent:
            del sys.modules[name]
