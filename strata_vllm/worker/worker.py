"""Carries out plans: starts each job, fences the model's layers and collects what has ended."""

import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from strata_vllm.config import Settings
from strata_vllm.device import Device, Event
from strata_vllm.device.pages import PageMap, page_table, round_up
from strata_vllm.protocol import (
    Copy,
    Done,
    GroupCost,
    Hello,
    Job,
    Load,
    Plan,
    Prefetch,
    Read,
    Report,
    Save,
    Survey,
    Weights,
    Write,
)
from strata_vllm.storage.dram import PinnedMemory
from strata_vllm.storage.extent import MAX_BLOCKS, size_bound
from strata_vllm.worker.disk import Disk, Shelf
from strata_vllm.worker.link import Copier
from strata_vllm.worker.tally import Tally
from strata_vllm.worker.transfer import Transfer

# A thread that wants the GIL back from a busy engine waits 5 ms by default, the time of several
# chunks. This holds only while a transfer is open.
_SWITCH_INTERVAL_S = 0.0002
_HEALTH_CHECK_S = 0.25


class WeightWatch(Protocol):
    revision: int

    def changes(self, check_model: bool) -> Weights | None:
        """The rank's weights, if they differ from what was last returned."""


@dataclass
class Received:
    """What vLLM is told of loads."""

    finished: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)


def slot_bytes(gpu: dict[int, PageMap]) -> int:
    """One slot size serves all groups, as one block size does in vLLM's pool."""
    return round_up(max(1, *(sum(pages.page_bytes) for pages in gpu.values())))


class Worker:
    """Each step: `begin`, `fence` for layers, `end_forward`, `start_saves`, `collect`, `report`."""

    def __init__(
        self,
        settings: Settings,
        device: Device,
        gpu: dict[int, PageMap],
        rank: int,
        shelf: Shelf,
        weights: WeightWatch,
        slots: int,
        shared_dram_fd: int = -1,
    ) -> None:
        self._device, self._gpu, self._rank, self._shelf = device, gpu, rank, shelf
        self._weights, self._slots = weights, slots
        self.tally = Tally()
        self._pool = PinnedMemory(device, slots, slot_bytes(gpu), shared_dram_fd)
        dram = {group: self._pool.page_map(pages.page_bytes) for group, pages in gpu.items()}
        # Three, so that a step never waits behind a background load, nor a load behind a save.
        self._layerwise, self._background, self._saver = (
            Copier(device, gpu, dram, self.tally, to_gpu) for to_gpu in (True, True, False)
        )
        has_disk = settings.disk_path and settings.disk_size != 0
        self.disk = Disk(settings, shelf, device, gpu, dram, self.tally) if has_disk else None
        self._layers = max(len(pages.page_bytes) for pages in gpu.values())
        self._open: dict[int, Transfer] = {}
        self._fenced: list[Transfer] = []
        self._saves: list[Save | Write] = []
        self._report = Report()
        self._forward: tuple[int, Event] | None = None
        self._timings: deque[tuple[int, Event, Event]] = deque()
        self._idle_switch_interval = sys.getswitchinterval()
        self._greeted = self._asleep = self._must_check_model = False

    def warm_up(self) -> None:
        """Compiles the kernels, which vLLM's own warm-up never reaches."""
        stream, memory = self._device.stream(), self._device.buffer(32)
        for target in (memory.address + 16, 0):
            stream.checksum(page_table(memory.address, target, 16))
        stream.copy(page_table(memory.address, memory.address + 16, 16))
        stream.record().synchronize()

    def hello(self) -> Hello:
        disk, groups = self.disk, {}
        for group, pages in self._gpu.items():
            sizes = pages.page_bytes
            most = disk.max_extent_blocks(sizes) if disk else MAX_BLOCKS
            groups[group] = GroupCost(sum(sizes), *size_bound(sizes), most)
        shard = self._shelf.shard if self._shelf.writes else None
        hello = Hello(self._rank, shard, self._slots, self._pool.unit_bytes, 0, groups)
        if disk:
            hello.disk_bytes, hello.io_paths = disk.capacity_bytes, " and ".join(disk.paths)
            hello.files = disk.everything(again=self._greeted)
        self._greeted = True
        return hello

    def begin(self, plan: Plan) -> None:
        self._asleep = plan.asleep
        self._must_check_model |= any(isinstance(j, Survey) and j.check_weights for j in plan.jobs)
        self._hear_weights()
        if self.disk:
            self.disk.do_chores(plan)
        for job in plan.jobs:
            if isinstance(job, Save) or (isinstance(job, Write) and job.from_gpu):
                self._saves.append(job)
            else:
                self._start(job, None)
        for job_id in plan.cancels:
            if transfer := self._open.get(job_id):
                transfer.fail()
        if plan.timed_tokens and not self._fenced:
            self._forward = plan.timed_tokens, self._device.mark(timing=True)

    @property
    def loading_layerwise(self) -> bool:
        return bool(self._fenced)

    def fence(self, layer: int) -> None:
        """Holds the model until this step's loads have brought the layer, or have failed."""
        began = time.perf_counter()
        for transfer in self._fenced:
            while not transfer.wait_for_layer(layer, _HEALTH_CHECK_S):
                self._check_deadlines()
            if event := transfer.event(layer):
                self._device.wait(event)
        self.tally.add("stall_seconds", "", time.perf_counter() - began)

    def fence_all(self) -> None:
        for layer in range(self._layers if self._fenced else 0):
            self.fence(layer)

    def end_forward(self, layers_were_fenced: bool = True) -> None:
        """After this, a layer-wise load has either proved right or failed."""
        self.fence_all()
        for transfer in self._fenced if not layers_were_fenced else ():
            transfer.fail()
            self.fence(0)
        self._fenced = []
        if self._forward:
            self._timings.append((*self._forward, self._device.mark(timing=True)))
            self._forward = None

    def start_saves(self) -> None:
        if self._saves:
            self._hear_weights()
            computed = self._device.mark()
            saves, self._saves = self._saves, []
            for job in saves:
                self._start(job, computed)

    def collect(self) -> Received:
        received = Received()
        self._check_deadlines()
        for transfer in [transfer for transfer in self._open.values() if transfer.ended]:
            job = self._open.pop(transfer.job.id).job
            self._report.done.append(Done(job.id, transfer.failed, tuple(transfer.bad)))
            for drive in self.disk.drives if self.disk else ():
                drive.forget(transfer)
            if isinstance(job, Load):
                _receive(job, transfer.failed, received)
            if not self._open:
                sys.setswitchinterval(self._idle_switch_interval)
        return received

    def report(self) -> Report:
        self._hear_weights()
        report, self._report = self._report, Report()
        report.files = self.disk.news() if self.disk else []
        report.counts = self.tally.take()
        while self._timings and self._timings[0][2].query():
            tokens, began, ended = self._timings.popleft()
            report.steps.append((tokens, began.elapsed_time(ended) / 1e3))
        return report

    def drain(self, timeout_s: float) -> None:
        """Lets open transfers finish, and stops those that take longer."""
        deadline = time.monotonic() + timeout_s
        for transfer in self._open.values():
            while not transfer.ended:
                if time.monotonic() > deadline:
                    transfer.fail()
                time.sleep(0.005)

    def sleep(self, timeout_s: float) -> None:
        """Nothing touches the weights or the KV cache until a plan says that they are back."""
        self._asleep = True
        self.drain(timeout_s)

    def close(self) -> None:
        self.drain(0)
        for copier in (self._layerwise, self._background, self._saver):
            copier.close()
        if self.disk:
            self.disk.close()
        self._pool.close()
        sys.setswitchinterval(self._idle_switch_interval)

    def _start(self, job: Job, computed: Event | None) -> None:
        # An identical rank fills the DRAM and the files that this one shares.
        idle = isinstance(job, Survey) or not (self._shelf.writes or isinstance(job, Load))
        transfer = self._open[job.id] = Transfer(job, [] if idle else self._pages_by_layer(job))
        if isinstance(job, Load) and job.layerwise:
            self._fenced.append(transfer)
        if job.revisions and job.revisions[self._rank] != self._weights.revision:
            transfer.fail()
        if self._asleep and (isinstance(job, Load) or computed):
            transfer.fail()
        if idle or transfer.failed:
            return
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        match job:
            case Load():
                if self.disk and job.reads:
                    self.disk.read(transfer, job.reads, to_gpu=True)
                if job.copies:
                    copier = self._layerwise if job.layerwise else self._background
                    copier.submit(transfer, job.copies)
            case Save():
                self._saver.submit(transfer, [job.copy], computed)
            case Prefetch() if self.disk:
                self.disk.read(transfer, [job.read], to_gpu=False)
            case Write() if self.disk:
                self.disk.write(transfer, job, computed)

    def _pages_by_layer(self, job: Job) -> list[int]:
        """A write has just one thing to wait for: that its file is published."""
        blocks = dict.fromkeys(self._gpu, 0)
        match job:
            case Load():
                parts: list[Copy | Read] = [*job.copies, *job.reads]
            case Save():
                parts = [job.copy]
            case Prefetch():
                parts = [job.read]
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
            overdue = isinstance(job, Load) and job.timeout_s is not None and age > job.timeout_s
            if overdue and not (transfer.failed or transfer.ended):
                self.tally.fault("slow_load", "", f"a load was given up after {age:.0f} s")
                transfer.fail()

    def _hear_weights(self) -> None:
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
