"""`strata doctor`."""

import json
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from strata_vllm.cli.gds_advice import gds_advice
from strata_vllm.cli.output import AsJson, Failure, print_json, progress, say
from strata_vllm.config import MIB, Settings, format_size, parse_settings, parse_size

_WARNINGS = {
    "tmpfs": "This folder is in memory: it counts against DRAM and does not outlast a reboot.",
    "overlay": "This folder goes when the container does: mount a drive there.",
}


@dataclass
class Gpu:
    name: str
    to_gpu_bytes_per_s: float | None = None
    from_gpu_bytes_per_s: float | None = None
    error: str | None = None


@dataclass
class Drive:
    path: str
    file_system: str
    free_bytes: int
    read_bytes_per_s: float
    write_bytes_per_s: float
    # Why each does not work, or None if it does.
    direct_refusal: str | None
    gds_refusal: str | None
    gds_advice: list[str]
    warning: str | None


def doctor(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Folders meant for disk_path, one a drive."),
    ] = None,
    size: Annotated[str, typer.Option(help="How much to write and read on each drive.")] = "1GiB",
    gpu: Annotated[int, typer.Option(min=0, help="Which GPU to try.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure the drive and the GPU link, try GPUDirect Storage, and print a config."""
    from strata_vllm.storage.memory import container_memory, dram_per_pool

    extra = _extra_config(paths or [])
    try:
        trial_bytes, folders = parse_size(size), parse_settings(extra).disk_path
    except ValueError as error:
        raise Failure(str(error)) from None
    if folders:
        extra["disk_path"] = folders[0] if len(folders) == 1 else list(folders)
    config = {
        "kv_connector": "StrataConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
    total, available = container_memory()
    memory = {
        "limit_bytes": total,
        "available_bytes": available,
        "default_dram_bytes": dram_per_pool(Settings(), 1, 1, 1),
    }
    with progress("Trying the GPU", None):
        link = _try_gpu(gpu)
    drives = [_try_drive(Path(path), trial_bytes, gpu if link else None) for path in folders]
    if as_json:
        print_json({"memory": memory, "gpu": link, "drives": drives, "kv_transfer_config": config})
        return
    _print_machine(memory, link)
    for drive in drives:
        _print_drive(drive)
    if not drives:
        say("Disk    none: give a folder on an NVMe drive to add the disk tier")
    say()
    say("Add this to `vllm serve MODEL`:")
    say("  --kv-transfer-config " + shlex.quote(json.dumps(config, separators=(",", ":"))))


def _extra_config(paths: list[Path]) -> dict[str, Any]:
    extra: dict[str, Any] = {"disk_path": paths} if paths else {}
    if len(paths) > 1:
        # The drives share the window. With GDS it takes GPU memory too, so each gets half of one.
        extra["staging_size"] = f"{len(paths) * Settings().staging_size // 2 // MIB}MiB"
    return extra


def _try_gpu(index: int) -> Gpu | None:
    import torch

    from strata_vllm.storage.rates import link_rates

    if not torch.cuda.is_available():
        return None
    if index >= (count := torch.cuda.device_count()):
        raise Failure(f"there is no GPU {index}: --gpu goes from 0 to {count - 1}")
    name = f"GPU {index}"
    try:
        name = torch.cuda.get_device_name(index)
        return Gpu(name, *link_rates(index))
    except RuntimeError as error:  # a running server may have all its memory
        return Gpu(name, error=str(error).partition("\n")[0])


def _try_drive(path: Path, size: int, gpu: int | None) -> Drive:
    from strata_vllm.storage import gds
    from strata_vllm.storage.rates import drive_rates

    # The server makes the folder. Trying its parent leaves nothing behind.
    place = next(folder for folder in (path, *path.parents) if folder.exists())
    free, chunk = shutil.disk_usage(place).free, Settings().chunk_size
    size = max(1, min(size, free // 2) // chunk) * chunk
    try:
        with progress("Measuring the drive", 2 * size) as advance:
            rates = drive_rates(place, size, chunk, on_progress=advance)
    except OSError as error:
        raise Failure(
            f"cannot write in {place}: {error.strerror}. Give a folder that this user can write to"
        ) from None
    with progress("Trying GPUDirect Storage", None):
        refusal = gds.probe(str(place), gpu)
    kind, direct = _file_system(place), not rates.direct_refusal
    advice = gds_advice(refusal, gpu is not None, kind, direct) if refusal else []
    return Drive(str(path), kind, free, *rates, refusal, advice, _WARNINGS.get(kind))


def _file_system(path: Path) -> str:
    import psutil

    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of several mounts on one mount point, the last hides the others.
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"


def _print_machine(memory: dict[str, int], gpu: Gpu | None) -> None:
    limit, available, default = map(format_size, memory.values())
    say(f"Memory  {limit}, {available} available; dram_size defaults to {default} for one GPU")
    if not gpu:
        say("GPU     none found")
    elif gpu.to_gpu_bytes_per_s and gpu.from_gpu_bytes_per_s:
        there, back = _rate(gpu.to_gpu_bytes_per_s), _rate(gpu.from_gpu_bytes_per_s)
        say(f"GPU     {gpu.name}: {there} from DRAM, {back} to DRAM")
    else:
        say(f"GPU     {gpu.name}: the link could not be measured: {gpu.error}")


def _print_drive(drive: Drive) -> None:
    way = f"buffered (no O_DIRECT: {drive.direct_refusal})" if drive.direct_refusal else "O_DIRECT"
    lines = [
        f"{_rate(drive.read_bytes_per_s)} read, {_rate(drive.write_bytes_per_s)} write, {way}",
        *([drive.warning] if drive.warning else []),
        f"GDS does not work: {drive.gds_refusal}" if drive.gds_refusal else "GDS works",
    ]
    if drive.gds_refusal:
        lines.append("Strata works without it, through pinned DRAM. To get it:")
    say(f"Disk    {drive.path}: {drive.file_system}, {format_size(drive.free_bytes)} free")
    for line in lines + [f"- {advice}" for advice in drive.gds_advice]:
        say(f"        {line}")


def _rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.2f} GB/s"
