"""A real worker on KV tensors of its own, driven without vLLM's engine."""

import dataclasses
import hashlib
import time
from pathlib import Path
from typing import Any, Self
from unittest import mock

import torch

from harness.server import has_gpu
from strata_vllm.config import parse_settings
from strata_vllm.device import open_device
from strata_vllm.device.pages import PageMap
from strata_vllm.protocol import (
    Copy,
    Direction,
    Job,
    Load,
    Plan,
    Read,
    Report,
    Save,
    TransferTime,
    Write,
    extent_name,
)
from strata_vllm.storage import gds
from strata_vllm.worker.disk import ShardInfo
from strata_vllm.worker.worker import Worker

_probe = gds.probe
_gds_refusals: dict[tuple[int, int | None], str | None] = {}


def _probe_once(folder: str, gpu: int | None) -> str | None:
    """A probe starts a process and a context, which takes seconds. A file system needs just one."""
    key = Path(folder).stat().st_dev, gpu
    if key not in _gds_refusals:
        _gds_refusals[key] = _probe(folder, gpu)
    return _gds_refusals[key]


class _FixedWeights:
    revision = 0

    def changes(self, check_model: bool) -> None:
        return None


@dataclasses.dataclass
class Rig:
    """`groups` has each cache group's page bytes by layer. It runs on the GPU if there is one."""

    groups: list[list[int]]
    blocks: int
    slots: int = 0
    disk_path: Path | list[Path] | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # None for the CPU, even where there is a GPU.
    gpu: int | None = 0

    def __enter__(self) -> Self:
        on_gpu = has_gpu() and self.gpu is not None
        where = torch.device("cuda", self.gpu) if on_gpu else torch.device("cpu")
        self.device = open_device(where.type, where.index)
        self.kv = [
            [torch.zeros((self.blocks, page), dtype=torch.uint8, device=where) for page in pages]
            for pages in self.groups
        ]
        self.maps = {
            group: PageMap.of([(kv.data_ptr(), kv.stride(0), kv.shape[1]) for kv in layers])
            for group, layers in enumerate(self.kv)
        }
        settings = parse_settings(self.settings | {"disk_path": self.disk_path})
        shard_info = ShardInfo("0" * 32, "rig", 0, 1, True, dict.fromkeys(self.maps, 64))
        with mock.patch.object(gds, "probe", _probe_once):
            self.worker = Worker(
                settings, self.device, self.maps, 0, shard_info, _FixedWeights(), self.slots
            )
        self.handshake = self.worker.handshake()
        self._last_id = 0
        return self

    def __exit__(self, *error: object) -> None:
        self.worker.close()

    def start(self, *jobs: Job) -> None:
        for job in jobs:
            job.id = self._last_id = self._last_id + 1
        self.worker.begin(Plan(list(jobs)))
        self.worker.start_saves()

    def finish(self, jobs: int = 1, between_polls: Any = lambda: time.sleep(0.0004)) -> Report:
        """Polls, as vLLM does, until that many jobs have ended."""
        report = Report()
        self.worker.end_forward()
        while True:
            self.worker.collect()
            if len(report.aggregate(self.worker.report()).results) >= jobs:
                return report
            between_polls()

    def run(self, *jobs: Job) -> Report:
        self.start(*jobs)
        return self.finish(len(jobs))

    def writes(self, sources: list[int], group: int = 0, from_gpu: bool = True) -> list[Write]:
        """The jobs that store one prefix in extents as long as the scheduler would make them."""
        cost = self.handshake.groups[group]
        length = max(1, min(cost.max_extent_blocks, (256 << 20) // cost.block_bytes))
        jobs = []
        for start in range(0, len(sources), length):
            part = sources[start : start + length]
            keys = [hashlib.sha256(b"%d" % (start + i)).digest() for i in range(len(part))]
            name = extent_name(group, start, len(keys), keys[-1])
            jobs.append(Write(name, group, start, keys, part, from_gpu, time.time()))
        return jobs


def moved(report: Report, direction: Direction) -> TransferTime:
    """The report's total for one direction."""
    own = [transfer for transfer in report.transfers if transfer.direction is direction]
    return TransferTime(direction, sum(t.size for t in own), sum(t.seconds for t in own))


def reads_of(writes: list[Write], targets: list[int], first: int = 0) -> list[Read]:
    """The reads that bring the prefix's blocks from `first` on into `targets`."""
    reads = []
    for job in writes:
        begin, end = max(first, job.start), min(first + len(targets), job.start + len(job.keys))
        if begin < end:
            own = targets[begin - first : end - first]
            reads.append(Read(job.name, job.group, len(job.keys), begin - job.start, own))
    return reads


def save(slots: list[int], blocks: list[int], group: int = 0) -> Save:
    return Save(Copy(group, slots, blocks))


def load(
    copies: list[Copy] | None = None, reads: list[Read] | None = None, layerwise: bool = False
) -> Load:
    return Load("request", layerwise, copies or [], reads or [])
