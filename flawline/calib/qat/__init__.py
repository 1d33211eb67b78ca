"""Quantization-aware training: the only part of calibration that needs torch."""
