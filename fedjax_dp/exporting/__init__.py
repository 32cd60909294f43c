"""Writes a trained model as files that ONNX Runtime or PyTorch run without this package."""

FORMAT_VERSION = 2  # Of export.json.
