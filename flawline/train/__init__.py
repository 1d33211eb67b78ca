"""Augmentation, assigner, loss and the training loop."""
