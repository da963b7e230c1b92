"""Strata in an engine that is named as Ray's data-parallel backend names it."""

from strata_vllm import connector


class StrataConnector(connector.StrataConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        vllm_config.instance_id += "_dp1"
        super().__init__(vllm_config, role, kv_cache_config)
