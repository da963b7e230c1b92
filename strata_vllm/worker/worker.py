"""Carries out plans: starts each job, makes layers wait for it, and collects its result."""

import itertools
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from strata_vllm.config import Settings
from strata_vllm.device import Device, Event
from strata_vllm.device.pages import PageMap, round_up
from strata_vllm.protocol import (
    CheckWeights,
    Copy,
    Erase,
    FileCorrupt,
    GroupSizes,
    Handshake,
    Job,
    JobResult,
    Load,
    Plan,
    PollWorkers,
    Prefetch,
    RankWeights,
    Read,
    Report,
    Save,
    StepTime,
    Write,
    reads_gpu,
)
from strata_vllm.storage.dram import PinnedMemory
from strata_vllm.storage.extent import MAX_BLOCKS, size_bound
from strata_vllm.worker.disk import Disk, ShardInfo
from strata_vllm.worker.dram_copier import DramCopier, dram_pieces
from strata_vllm.worker.drive import STALL_S
from strata_vllm.worker.pieces import Piece
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.transfer import Transfer

# A thread that wants the GIL back from a busy engine waits 5 ms by default, the time of several
# chunks. This holds only while a transfer is open.
_SWITCH_INTERVAL_S = 0.0002
_HEALTH_CHECK_S = 0.25


class WeightSource(Protocol):
    revision: int

    def changes(self, check_model: bool) -> RankWeights | None:
        """The rank's weights, if they differ from what was last returned."""


@dataclass
class Received:
    """The loads that have ended, in the form that vLLM's hooks return."""

    finished: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)


def slot_bytes(gpu: dict[int, PageMap]) -> int:
    """One slot size serves all groups, as one block size does in vLLM's pool."""
    return round_up(max(1, *(sum(pages.page_bytes) for pages in gpu.values())))


class Worker:
    """A step calls `begin`, the waits, `end_forward`, `start_saves`, `collect` and `report`."""

    def __init__(
        self,
        settings: Settings,
        device: Device,
        gpu: dict[int, PageMap],
        rank: int,
        shard_info: ShardInfo,
        weights: WeightSource,
        slots: int,
        shared_dram_fd: int = -1,
    ) -> None:
        self._device, self._gpu, self._rank, self._shard_info = device, gpu, rank, shard_info
        self._weights, self._slots = weights, slots
        self.stats = WorkerStats()
        self._pool = PinnedMemory(device, slots, slot_bytes(gpu), shared_dram_fd)
        self._dram = {group: self._pool.page_map(pages.page_bytes) for group, pages in gpu.items()}
        self._loader = DramCopier(device, self.stats, to_gpu=True)
        self._saver = DramCopier(device, self.stats, to_gpu=False)
        self.disk = None
        if settings.has_disk:
            self.disk = Disk(
                settings, shard_info, device, gpu, self._dram, self._loader, self.stats
            )
        self._layers = max(len(pages.page_bytes) for pages in gpu.values())
        self._open: dict[int, Transfer] = {}
        self._layerwise_loads: list[Transfer] = []
        self._pending_layers: set[int] = set()
        # The model's events before and after each wait for layers.
        self._stalls: deque[tuple[Event, Event]] = deque()
        self._saves: list[Job] = []
        self._report = Report()
        self._forward: tuple[int, Event] | None = None
        self._timings: deque[tuple[int, Event, Event]] = deque()
        self._idle_switch_interval = sys.getswitchinterval()
        self._sent_handshake = self._asleep = self._must_check_model = False

    def handshake(self) -> Handshake:
        disk, groups = self.disk, {}
        for group, pages in self._gpu.items():
            sizes = pages.page_bytes
            most = disk.max_extent_blocks(sizes) if disk else MAX_BLOCKS
            groups[group] = GroupSizes(sum(sizes), *size_bound(sizes), most)
        shard = self._shard_info.written_shard
        handshake = Handshake(self._rank, shard, self._slots, self._pool.unit_bytes, 0, groups)
        if disk:
            handshake.disk_bytes, handshake.io_paths = disk.capacity_bytes, " and ".join(disk.paths)
            handshake.file_events = disk.scan(again=self._sent_handshake)
        self._sent_handshake = True
        return handshake

    def begin(self, plan: Plan) -> None:
        self._asleep = plan.asleep
        self._must_check_model |= any(isinstance(job, CheckWeights) for job in plan.jobs)
        self._check_weights()
        if self.disk:
            self.disk.update_files(plan)
        others = []
        for job in plan.jobs:
            if reads_gpu(job):
                self._saves.append(job)
            else:
                others.append(job)
        self._start(others, None)
        for job_id in plan.cancels:
            if transfer := self._open.get(job_id):
                transfer.fail()
        if plan.timed_tokens and not self._layerwise_loads:
            self._forward = plan.timed_tokens, self._device.mark(timing=True)

    @property
    def loading_layerwise(self) -> bool:
        return bool(self._layerwise_loads)

    def wait_for_layer_load(self, layer: int) -> None:
        """Blocks the model until this step's loads have delivered the layer, or have failed."""
        self._wait_for_layers(self._pending_layers & {layer})

    def wait_for_all_layers(self) -> None:
        self._wait_for_layers(set(self._pending_layers))

    def end_forward(self, layers_have_waited: bool = True) -> None:
        """After this, a layer-wise load has either passed its checksums or failed."""
        self.wait_for_all_layers()
        for transfer in self._layerwise_loads:
            if not layers_have_waited:
                transfer.fail()
            # vLLM needs a failure in the load's own step, so its last copies must have ended.
            while transfer.failed and not transfer.wait_for_layer(0, _HEALTH_CHECK_S):
                pass
        self._layerwise_loads = []
        if self._forward:
            self._timings.append((*self._forward, self._device.mark(timing=True)))
            self._forward = None

    def start_saves(self) -> None:
        if self._saves:
            self._check_weights()
            saves, self._saves = self._saves, []
            self._start(saves, computed=self._device.mark())

    def collect(self) -> Received:
        received = Received()
        self._check_deadlines()
        for transfer in [transfer for transfer in self._open.values() if transfer.ended]:
            job = self._open.pop(transfer.job.id).job
            self._report.results.append(JobResult(job.id, transfer.failed))
            self._report.file_events += map(FileCorrupt, sorted(transfer.corrupt))
            for drive in self.disk.drives if self.disk else ():
                drive.on_transfer_end(transfer)
            if isinstance(job, Load):
                _receive(job, transfer.failed, received)
            if not self._open:
                sys.setswitchinterval(self._idle_switch_interval)
        return received

    def report(self) -> Report:
        self._check_weights()
        report, self._report = self._report, Report()
        if self.disk:
            # First, so that no earlier `FileAdded` of a corrupt file comes after its `FileCorrupt`.
            report.file_events[:0] = self.disk.take_events()
        while self._stalls and self._stalls[0][1].query():
            began, ended = self._stalls.popleft()
            self.stats.add("stall_seconds", "", began.elapsed_time(ended) / 1e3)
        report.counts, report.transfers = self.stats.take()
        while self._timings and self._timings[0][2].query():
            tokens, began, ended = self._timings.popleft()
            report.steps.append(StepTime(tokens, began.elapsed_time(ended) / 1e3))
        return report

    def drain(self, timeout_s: float) -> None:
        """Lets open transfers finish, and fails those that take longer."""
        deadline = time.monotonic() + timeout_s
        while running := [transfer for transfer in self._open.values() if not transfer.ended]:
            overdue_s = time.monotonic() - deadline
            if overdue_s > STALL_S:  # a failed transfer waits only for its copies on the GPU
                self.stats.fault("device", "drain", f"a copy has taken over {STALL_S:g} s")
                return
            for transfer in running if overdue_s > 0 else ():
                transfer.fail()
            self._check_deadlines()
            time.sleep(0.005)

    def sleep(self, timeout_s: float) -> None:
        """Nothing touches the weights or the KV cache until a plan says that they are back."""
        self._asleep = True
        self.drain(timeout_s)

    def close(self) -> None:
        self.drain(0)
        self._loader.close()
        self._saver.close()
        if self.disk:
            self.disk.close()
        self._pool.close()
        sys.setswitchinterval(self._idle_switch_interval)

    def _wait_for_layers(self, layers: set[int]) -> None:
        if not layers:
            return
        self._pending_layers -= layers
        # Timed on the model's stream, since the host runs ahead of the GPU.
        began = self._device.mark(timing=True)
        for layer, transfer in itertools.product(sorted(layers), self._layerwise_loads):
            while not transfer.wait_for_layer(layer, _HEALTH_CHECK_S):
                self._check_deadlines()
            if event := transfer.event(layer):
                self._device.wait(event)
        self._stalls.append((began, self._device.mark(timing=True)))

    def _start(self, jobs: list[Job], computed: Event | None) -> None:
        """Hands over all the loads at once, so that the first does not run ahead of the rest."""
        loads: list[Iterator[Piece]] = []
        reads: dict[Transfer, list[Read]] = {}
        for job in jobs:
            if not (transfer := self._open_transfer(job, computed)):
                continue
            match job:
                case Load():
                    reads[transfer] = job.reads
                    loads += [self._pieces(transfer, copy, to_gpu=True) for copy in job.copies]
                case Prefetch():
                    reads[transfer] = [job.read]
                case Save():
                    self._saver.submit_runs([self._pieces(transfer, job.copy, to_gpu=False)])
                case Write() if self.disk:
                    self.disk.write(transfer, job)
                case Erase() if self.disk:
                    self.disk.erase(transfer, job)
        if self.disk and reads:
            self.disk.read(reads)
        if loads:
            self._loader.submit_runs(loads)

    def _open_transfer(self, job: Job, computed: Event | None) -> Transfer | None:
        """Returns the transfer if there is work to do on it."""
        # A rank that shares an identical rank's DRAM and files has nothing to do but loads.
        idle = isinstance(job, PollWorkers) or not (
            self._shard_info.writes or isinstance(job, Load)
        )
        missing = [] if idle else self._pages_by_layer(job)
        transfer = self._open[job.id] = Transfer(job, missing, computed)
        if isinstance(job, Erase):
            for earlier in self._open.values():
                if isinstance(earlier.job, Write):
                    earlier.fail()
        if transfer.layerwise:
            self._layerwise_loads.append(transfer)
            self._pending_layers = set(range(self._layers))
        if job.revisions and job.revisions[self._rank] != self._weights.revision:
            transfer.fail()
        if self._asleep and (isinstance(job, Load) or computed):
            transfer.fail()
        if idle or transfer.failed:
            return None
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        return transfer

    def _pieces(self, transfer: Transfer, copy: Copy, to_gpu: bool) -> Iterator[Piece]:
        return dram_pieces(transfer, copy, self._dram[copy.group], self._gpu[copy.group], to_gpu)

    def _pages_by_layer(self, job: Job) -> list[int]:
        """What the transfer counts down: pages, or a write's file, or an erasure's records."""
        blocks = dict.fromkeys(self._gpu, 0)
        match job:
            case Load():
                parts: list[Copy | Read] = [*job.copies, *job.reads]
            case Save():
                parts = [job.copy]
            case Prefetch():
                parts = [job.read]
            case Erase():
                return [len(self.disk.drives) if self.disk else 0]
            case _:
                return [1]
        for part in parts:
            blocks[part.group] += len(part.blocks if isinstance(part, Copy) else part.targets)
        layers = {group: len(pages.sizes) for group, pages in self._gpu.items()}
        return [
            sum(count for group, count in blocks.items() if layer < layers[group])
            for layer in range(self._layers)
        ]

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        for drive in self.disk.drives if self.disk else ():
            drive.check_health(now)
        for transfer in self._open.values():
            job, age = transfer.job, now - transfer.started_at
            # The catalog keeps trying to record an erasure, so its job need not stay open.
            timeout_s = (
                STALL_S if job.timeout_s is None and isinstance(job, Erase) else job.timeout_s
            )
            if (
                timeout_s is not None
                and age > timeout_s
                and not (transfer.failed or transfer.ended)
            ):
                kind = type(job).__name__.lower()
                cause = "slow_load" if isinstance(job, Load) else "slow_job"
                self.stats.fault(cause, kind, f"gave up on a {kind} job after {age:.0f} s")
                transfer.fail()

    def _check_weights(self) -> None:
        if self._asleep:
            return
        check_model, self._must_check_model = self._must_check_model, False
        if weights := self._weights.changes(check_model):
            self._report.weights.append(weights)


def _receive(job: Load, failed: bool, received: Received) -> None:
    if not job.layerwise:
        received.finished.add(job.request_id)
        if failed:
            received.failed.add(job.request_id)
    elif failed:
        for blocks in (*(c.blocks for c in job.copies), *(r.targets for r in job.reads)):
            received.invalid_blocks.update(blocks)
