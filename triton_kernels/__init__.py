"""Triton kernels, installed as `strata_vllm.kernels`."""
