"""Strata: a vLLM KV connector that keeps long prompts in pinned DRAM and on NVMe."""

import logging

# Under vLLM's logger, to share its format and its handlers.
logger = logging.getLogger("vllm.strata")


def register() -> None:
    """vLLM's plugin hook: makes the connector known by its name alone."""
    from strata_vllm.vllm_compat.startup import register_connector

    register_connector()
