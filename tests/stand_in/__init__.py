"""A stand-in for CUDA's driver, so that the CUDA code runs where there is no GPU.

`python -m tests.stand_in COMMAND` runs a command on it. See docs/development.md.
"""
