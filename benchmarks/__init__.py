"""Benchmarks. Each is one command, run from the repository root with `python -m`."""
