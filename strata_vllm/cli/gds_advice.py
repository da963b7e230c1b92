"""What to change on a machine where GPUDirect Storage does not work."""

from pathlib import Path

_LOCAL_FILE_SYSTEMS = ("ext4", "xfs")
_SHARED_FILE_SYSTEMS = ("lustre", "nfs", "nfs4", "wekafs", "gpfs", "beegfs")
_UDEV = Path("/run/udev")
_MODULE = Path("/proc/driver/nvidia-fs")
_DEVICE = Path("/dev/nvidia-fs0")


def gds_advice(refusal: str, has_gpu: bool, file_system: str, direct: bool) -> list[str]:
    if not has_gpu:
        return ["Run this where a GPU is visible (in Docker: --gpus all)."]
    advice = []
    if "not installed" in refusal:
        advice.append("Install kvikio: pip install 'strata-vllm[gds]'.")
    if not direct or file_system not in _LOCAL_FILE_SYSTEMS + _SHARED_FILE_SYSTEMS:
        advice.append(
            "Put the folder on XFS or ordered-mode ext4 on NVMe (in Docker: a bind mount of it)."
        )
    if not _UDEV.exists():
        advice.append("cuFile needs /run/udev (in Docker: -v /run/udev:/run/udev:ro).")
    if not _MODULE.exists():
        advice.append(
            "Load the nvidia-fs module on the host, or set up P2PDMA "
            "(CUDA 12.8, Linux 6.2, no RAID 0)."
        )
    elif not _DEVICE.exists():
        advice.append("Make the /dev/nvidia-fs* devices visible (in Docker: --device for each).")
    return [*advice, "NVIDIA's `gdscheck -p` lists what else the host lacks."]
