"""vLLM's logical ids, CUDA's visible ordinals and NVML's physical numbers are not the same."""

import os
import subprocess
import sys

import pytest

from strata_vllm.device import driver

pytestmark = pytest.mark.stand_in

# As a worker with `--device-ids 0`, or under Ray. Physical GPU 0 is then CUDA's second.
ON_ONE_GPU = """
import sys, torch
from vllm.platforms import current_platform, interface
from tests import conftest
from tests.cuda.test_streams import check_chunks_outnumber_buffers
interface.set_assigned_physical_gpu_ids([0])
gpu = current_platform.logical_device_id_to_visible_device_id(0)
torch.cuda.set_device(gpu)
with conftest.tensors.TorchOnCpu():
    for io in ("posix", "gds"):
        check_chunks_outnumber_buffers(sys.argv[1], io, gpu)
print(type(current_platform).__name__, gpu, [torch._C._cuda_hasPrimaryContext(n) for n in (0, 1)])
"""


def test_a_worker_uses_its_own_gpu_and_leaves_no_context_on_another(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "1,0"}
    command = [sys.executable, "-c", ON_ONE_GPU, tmp_path]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.stdout.endswith("NvmlCudaPlatform 1 [False, True]\n"), run.stderr


@pytest.mark.parametrize(
    ("mask", "cpus"), [("00000001,00000006\n", {1, 2, 32}), ("", set()), (None, set())]
)
def test_the_nearest_cpus_are_those_of_the_gpu_s_pci_address(tmp_path, mask, cpus):
    (tmp_path / "0000:a1:00.0").mkdir()
    if mask is not None:
        (tmp_path / "0000:a1:00.0/local_cpus").write_text(mask)
    assert driver.nearest_cpus(1, tmp_path) == cpus
    assert driver.nearest_cpus(0, tmp_path) == driver.nearest_cpus(7, tmp_path) == set()
