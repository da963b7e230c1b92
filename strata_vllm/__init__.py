"""Strata: a vLLM KV connector that keeps long prompts in pinned DRAM and on NVMe."""


def register() -> None:
    """vLLM's plugin hook: makes the connector known by its name alone."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(
        "StrataConnector", "strata_vllm.connector", "StrataConnector"
    )
