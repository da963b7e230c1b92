"""What Strata cannot serve stops the start, with a message that names it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from strata_vllm.config import ConfigError
from strata_vllm.vllm_compat import support
from tests.vllm_compat.caches import BLOCKS, attention, group

FULL = group([attention()])


class OwnLayoutSpec(AttentionSpec):
    has_layer_views = False


def check(groups=(FULL,), layout="LBNHC", **changes):
    """`changes` are by section of vLLM's config, as in `parallel={"world_size": 2}`."""
    config = VllmConfig()
    config.kv_transfer_config = KVTransferConfig(kv_connector="StrataConnector", kv_role="kv_both")
    config.model_config = SimpleNamespace(runner_type="generate", is_prefix_caching_supported=True)
    for section, values in changes.items():
        for name, value in values.items():
            assert hasattr(getattr(config, f"{section}_config"), name)
            setattr(getattr(config, f"{section}_config"), name, value)
    support.check_engine(config, KVCacheConfig(BLOCKS, [], list(groups), kv_cache_layout=layout))


def beside_full(manager, **params):
    return {"groups": [FULL, group([attention()], manager, "other", **params)]}


@pytest.mark.parametrize(
    "setup",
    [
        *({"layout": layout} for layout in ("LBNHC", "LBHNC", "BLNHC", "BLHNC")),
        beside_full(managers.SlidingWindowManager, sliding_window=128),
        beside_full(managers.ChunkedLocalAttentionManager, attention_chunk_size=128),
        beside_full(managers.MambaManager, enable_prefix_caching=True),
        {"model": {"runner_type": "pooling"}},
        {"parallel": {"distributed_executor_backend": "external_launcher"}},
    ],
)
def test_accepted(setup):
    check(**setup)


REFUSALS = {
    "kv_role kv_producer": {"kv_transfer": {"kv_role": "kv_producer"}},
    "kv_role kv_consumer": {"kv_transfer": {"kv_role": "kv_consumer"}},
    "device type tpu": {"device": {"device_type": "tpu"}},
    "prefill context parallelism": {"parallel": {"prefill_context_parallel_size": 2}},
    "external_launcher": {
        "parallel": {"distributed_executor_backend": "external_launcher", "world_size": 2}
    },
    "pooling model": {"model": {"runner_type": "pooling", "is_prefix_caching_supported": False}},
    "no reusable KV cache": {"groups": []},
    "HiSparse": {"groups": [FULL, replace(FULL, host_resident=True)]},
    "layout LHBNC": {"layout": "LHBNC"},
    "layout BHLNC": {"layout": "BHLNC"},
    "--enable-prefix-caching": beside_full(managers.MambaManager),
    "RSWAManager": beside_full(managers.RSWAManager, rswa_window=128),
    "SinkFullAttentionManager": beside_full(managers.SinkFullAttentionManager, sink_len=16),
    "CrossAttentionManager": beside_full(managers.CrossAttentionManager),
    "OwnLayoutSpec": {"groups": [group([OwnLayoutSpec(**vars(attention()))])]},
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refused_by_name(name):
    with pytest.raises(ConfigError, match=name):
        check(**REFUSALS[name])


@pytest.mark.parametrize("installed", ["0.34.2", "0.37.0", "0.360.0", "1.35.0"])
def test_another_vllm_is_refused(monkeypatch, installed):
    monkeypatch.setattr(support, "version", lambda package: installed)

    with pytest.raises(ConfigError, match=f"0.35.x and 0.36.x, and vLLM {installed} is installed"):
        support.check_vllm_version()
