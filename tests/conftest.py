import os

import pytest
from hypothesis import HealthCheck, settings

from harness import has_gpu, models, on_real_gpu, on_stand_in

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


def pytest_collection_modifyitems(config, items):
    """Leaves out what another part of `make test` runs, since it needs another driver."""
    unmet = {"cuda": not has_gpu(), "stand_in": not on_stand_in()}
    elsewhere = [item for item in items if any(unmet.get(m.name) for m in item.iter_markers())]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not on_real_gpu():
        pytest.skip("needs a real GPU")


if on_stand_in():
    from tests.stand_in import controls, kernels, tensors

    kernels.install()

    @pytest.fixture(autouse=True)
    def stand_in_gpu():
        with tensors.TorchOnCpu():
            yield
        assert not controls.take_fault()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("llama"))
