"""Latency, throughput, start-up time and memory of a bundle on this machine."""
