"""Imports Strata's kernel before the CPU engine turns Triton's interpreter on for the rest."""

import os

os.environ["TRITON_INTERPRET"] = "0"

import strata_vllm.kernels.pages  # noqa: F401

from tests.stand_in import kernels

kernels.install()
