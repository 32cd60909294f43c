"""Pretrained backbones, and their split into frozen and trainable tensors."""
