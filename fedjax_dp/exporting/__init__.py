"""A trained model -> files that ONNX Runtime or PyTorch run without this package."""
