"""Measures all of the manual's figures for a device, and writes them into it: `python -m benchmarks`."""
