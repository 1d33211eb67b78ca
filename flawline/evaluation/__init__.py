"""Accuracy, escape and false-reject rates of a bundle; threshold tuning; verification."""
