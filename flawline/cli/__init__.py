"""Thin click commands; each imports its stage only when run."""
