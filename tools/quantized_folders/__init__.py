"""Packs a small model with each quantization library."""
