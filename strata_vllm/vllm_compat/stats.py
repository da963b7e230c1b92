"""vLLM's base classes for a connector's metrics."""

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

__all__ = ["KVConnectorPromMetrics", "KVConnectorStats"]
