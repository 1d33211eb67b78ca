"""Sequences that span stages."""
