"""What Strata does in a vLLM server before its engines start."""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from strata_vllm.config import ConfigError, Settings
from strata_vllm.vllm_compat.parallel import export_local_engines
from strata_vllm.vllm_compat.patching import find_caller

# Within the 10 s that Docker allows.
_SHUTDOWN_TIMEOUT_S = 5


def register_connector() -> None:
    """All that happens in a server that does not use Strata. vLLM imports the class on demand."""
    KVConnectorFactory.register_connector(
        "StrataConnector", "strata_vllm.connector", "StrataConnector"
    )


def prepare_config(settings: Settings) -> None:
    """Checks and adjusts the server's VllmConfig, if vLLM is now validating it.

    No hook is given that config before the engines start. But validation calls the connector's
    `kv_cache_access`, which calls this, so the config is on the stack.
    """
    config = find_caller("_resolve_extensible_kv_cache")
    # Engines and workers derive more configs from the server's. Those are left alone.
    if config is None or find_caller("create_engine_config") is None:
        return
    if (size := config.cache_config.kv_offloading_size) is not None:
        raise ConfigError(
            "--kv-offloading-size would replace Strata with another connector: remove it, and set "
            f'"dram_size": "{size:g}GiB" in kv_connector_extra_config.'
        )
    export_local_engines(config.parallel_config)
    # By default SIGTERM kills the engine at once, before the last blocks are written to disk.
    if settings.has_disk:
        config.shutdown_timeout = config.shutdown_timeout or _SHUTDOWN_TIMEOUT_S
