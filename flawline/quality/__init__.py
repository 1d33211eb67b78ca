"""Accuracy, escape and false-reject rates, thresholds and the report."""
