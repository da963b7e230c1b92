import os

import pytest
from hypothesis import HealthCheck, settings

from harness import has_gpu, models

os.environ["VLLM_NO_USAGE_STATS"] = "1"
if not has_gpu():
    # Both are read when vLLM and Triton are first imported.
    os.environ["STRATA_CPU_ENGINE"] = "1"
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("llama"))
