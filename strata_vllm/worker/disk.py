"""The disk tier of one rank: its drives, their budgets and the staging window."""

import contextlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from strata_vllm import logger
from strata_vllm.config import ConfigError, Settings, format_size
from strata_vllm.device import Device
from strata_vllm.device.cpu import CpuDevice
from strata_vllm.device.pages import PageMap, round_up
from strata_vllm.protocol import DriveStatus, Erase, FileEvent, Load, Plan, Read, Write
from strata_vllm.storage import gds
from strata_vllm.storage.extent import MAX_BLOCKS, MAX_KEY_BYTES, MAX_MODEL_NAME, FileId, Header
from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES, make_folder
from strata_vllm.storage.posix import probe_direct
from strata_vllm.worker.catalog import Catalog
from strata_vllm.worker.dram_copier import DramCopier
from strata_vllm.worker.drive import Drive
from strata_vllm.worker.extent_reader import ExtentReader
from strata_vllm.worker.reads import ReadQueue
from strata_vllm.worker.scatter import Scatter
from strata_vllm.worker.staging import Route, StagingWindow
from strata_vllm.worker.stats import WorkerStats
from strata_vllm.worker.transfer import Transfer
from strata_vllm.worker.writes import WriteQueue, WriteTask

_DEFAULT_SHARE = 0.8
# Writing threads for each drive. Each keeps one staging buffer, and reads share the others.
_WRITERS = 4
# After this long the server starts, and the remaining headers are read while it serves.
_SCAN_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class ShardInfo:
    """Which shard of which model this rank holds. It determines the names of its files."""

    namespace: str
    model: str
    shard: int
    shards: int
    # False for a rank whose KV is identical to another's: it only reads.
    writes: bool
    block_tokens: dict[int, int]

    @property
    def written_shard(self) -> int | None:
        return self.shard if self.writes else None


class Disk:
    def __init__(
        self,
        settings: Settings,
        shard_info: ShardInfo,
        device: Device,
        gpu: dict[int, PageMap],
        dram: dict[int, PageMap],
        loader: DramCopier,
        stats: WorkerStats,
    ) -> None:
        self._shard_info, self._gpu, self._dram = shard_info, gpu, dram
        self._device, self._loader = device, loader
        largest_page = max(max(pages.page_bytes, default=0) for pages in gpu.values())
        self._chunk_bytes = round_up(max(settings.chunk_size, largest_page))
        catalogs = [
            Catalog(Path(path), number, shard_info.namespace, shard_info.written_shard, stats)
            for number, path in enumerate(settings.disk_path)
        ]
        self.capacity_bytes = _set_limits(catalogs, settings.disk_size)

        per_drive = max(2, settings.staging_size // self._chunk_bytes // len(catalogs))
        self.window = StagingWindow(device, per_drive * len(catalogs), self._chunk_bytes)
        refusals = [self._try_gds(settings, path) for path in settings.disk_path]
        buffers, writers = self.window.buffers(), max(1, min(_WRITERS, per_drive // 4))

        self._scatter = loader.scatter = Scatter(device, stats)
        self._host_scatter = Scatter(CpuDevice(), stats) if device.is_gpu else self._scatter
        self.drives: list[Drive] = []
        self.paths: list[str] = []
        self._reported_offline: set[int] = set()
        self._reads: dict[Drive, ReadQueue] = {}
        self._writes: dict[Drive, WriteQueue] = {}
        for number, (catalog, refusal) in enumerate(zip(catalogs, refusals, strict=True)):
            own = buffers[number * per_drive :][:per_drive]
            drive = Drive(catalog, not refusal, stats)
            reads = self._reads[drive] = ReadQueue(
                drive, device, own[writers:], self._chunk_bytes, stats
            )
            self._writes[drive] = WriteQueue(
                drive, device, own[:writers], self._chunk_bytes, stats, reads.idle
            )
            self.drives.append(drive)
            self.paths.append(_describe(catalog.folder.root, refusal))
            catalog.start()

    def max_extent_blocks(self, page_bytes: list[int]) -> int:
        """The most blocks for which one layer fits a chunk, and the header does too."""
        header_bytes = 2 * (8 * len(page_bytes) + MAX_KEY_BYTES)
        return min(MAX_BLOCKS, self._chunk_bytes // max([header_bytes, *page_bytes]))

    def scan(self, again: bool) -> list[FileEvent]:
        """Waits for an event for each of this rank's files, and for each offline drive."""
        for drive in self.drives if again else ():
            drive.catalog.rescan()
        deadline = time.monotonic() + _SCAN_TIMEOUT_S
        for number, drive in enumerate(self.drives):
            if drive.online:
                drive.catalog.scanned.wait(deadline - time.monotonic())
            else:
                self._reported_offline.discard(number)
        return self.take_events()

    def take_events(self) -> list[FileEvent]:
        """A rank that only reads has none. If it alone sees a drive fail, it fails its loads."""
        events: list[FileEvent] = []
        for number, drive in enumerate(self.drives if self._shard_info.writes else ()):
            events += drive.catalog.take_events()
            if (online := drive.online) == (number in self._reported_offline):
                self._reported_offline ^= {number}
                events.append(DriveStatus(self._shard_info.shard, number, online))
        return events

    def update_files(self, plan: Plan) -> None:
        """Queues the plan's deletes and touches."""
        info = self._shard_info
        for drive in self.drives if info.writes else ():
            for name, used_at in plan.deletes.items():
                # Every shard, so that this rank's next write need not wait for the other ranks.
                for shard in range(info.shards):
                    drive.catalog.delete(str(FileId(name, info.namespace, shard)), used_at)
            for name, used_at in plan.touches.items():
                drive.catalog.touch(str(self._file_id(name)), used_at)

    def read(self, work: dict[Transfer, list[Read]]) -> None:
        """Takes all of a step's reads at once, so that its loads move together."""
        readers: dict[Drive, dict[Transfer, list[ExtentReader]]] = {}
        # Read once, since a load's pieces stay in order only if they all take the same route.
        has_gds = {drive: drive.gds for drive in self.drives}
        for transfer, reads in work.items():
            for read in reads:
                drive, reader = self._reader(read, isinstance(transfer.job, Load), has_gds)
                if reader.size and drive.accept(transfer, read.name):
                    readers.setdefault(drive, {}).setdefault(transfer, []).append(reader)
        for drive, own in readers.items():
            self._reads[drive].submit(own)

    def write(self, transfer: Transfer, job: Write) -> None:
        if not (drives := [drive for drive in self.drives if drive.writable]):
            transfer.fail()
            return
        # The least full drive. Equal drives then alternate, which stripes long reads across them.
        drive = min(drives, key=self._fill)
        shard_info, route = self._shard_info, self._route(drive, job.group, job.from_gpu, drive.gds)
        page_bytes = route.pages.page_bytes
        header = Header(
            namespace=shard_info.namespace,
            model=shard_info.model[-MAX_MODEL_NAME:],
            shard=shard_info.shard,
            group=job.group,
            block_tokens=shard_info.block_tokens[job.group],
            start=job.start,
            blocks=len(job.keys),
            page_bytes=page_bytes,
            keys=b"".join(job.keys),
            checksums=bytes(8 * len(job.keys) * len(page_bytes)),
        )
        if drive.accept(transfer, job.name):
            self._writes[drive].submit(WriteTask(transfer, job, header, route))

    def erase(self, transfer: Transfer, job: Erase) -> None:
        for drive in self.drives:
            drive.catalog.erase(job.token, transfer)

    def close(self) -> None:
        for drive in self.drives:
            drive.catalog.close()
            self._reads[drive].close()
            self._writes[drive].close()
        self._scatter.close()
        self._host_scatter.close()
        self.window.close(in_use=any(drive.busy for drive in self.drives))

    def _file_id(self, name: str) -> FileId:
        return FileId(name, self._shard_info.namespace, self._shard_info.shard)

    def _reader(
        self, read: Read, to_gpu: bool, has_gds: dict[Drive, bool]
    ) -> tuple[Drive, ExtentReader]:
        file_id = self._file_id(read.name)
        name = str(file_id)
        # A rank that only reads may be asked for a file before it has listed it.
        places = [drive for drive in self.drives if name in drive.catalog.folder] or self.drives
        places = [drive for drive in places if drive.online] or places
        paths = [drive.catalog.folder.path(name) for drive in places]
        route = self._route(places[0], read.group, to_gpu, has_gds[places[0]])
        if not to_gpu:
            deliver = self._host_scatter.submit
        elif route.gpu_window or not self._device.is_gpu:
            deliver = self._scatter.submit
        else:
            # DMA needs no free SM, so the buffer comes back however busy the model keeps the GPU.
            deliver = self._loader.submit
        return places[0], ExtentReader(read, file_id, paths, route, deliver)

    def _route(self, drive: Drive, group: int, on_gpu: bool, has_gds: bool) -> Route:
        pages = (self._gpu if on_gpu else self._dram)[group]
        gpu_window = self.window.gpu if on_gpu and has_gds else None
        return Route(pages, on_gpu, gpu_window, drive.on_direct_refusal)

    def _fill(self, drive: Drive) -> float:
        folder = drive.catalog.folder
        return (folder.used + self._writes[drive].queued_bytes) / max(folder.limit, 1)

    def _try_gds(self, settings: Settings, path: str) -> str | None:
        """Why the folder is not reached by GPUDirect Storage, or None if it is."""
        if settings.io == "posix":
            return "io is posix"
        refusal = gds.probe(path, self._device.index if self._device.is_gpu else None)
        try:
            if not refusal:
                self.window.mirror_on_gpu()
        except gds.GdsRefused as error:
            refusal = str(error)
        if refusal and settings.io == "gds":
            self.window.close(in_use=False)
            raise ConfigError(
                f"Strata's io is gds, but GPUDirect Storage does not work in {path}: {refusal}. "
                "Run `strata doctor` on it, or set io to auto."
            )
        return refusal


def _set_limits(catalogs: list[Catalog], disk_size: int | None) -> int:
    """Shares the budget in proportion to each folder's room. Returns what is left for extents."""
    rooms, devices = [], []
    for folder in (catalog.folder for catalog in catalogs):
        try:
            make_folder(folder.root, parents=True)
            with contextlib.suppress(OSError):  # the catalog reports it, and tries again
                folder.refresh()
            devices.append(folder.root.stat().st_dev)
            rooms.append((folder.used, shutil.disk_usage(folder.root).free))
        except OSError as error:
            raise ConfigError(
                f"Strata cannot use disk_path {folder.root}: {error.strerror}. "
                "Give a folder that this user can create or write to."
            ) from None
    usable = [
        used + free // devices.count(d) for (used, free), d in zip(rooms, devices, strict=True)
    ]
    total = int(sum(usable) * _DEFAULT_SHARE) if disk_size is None else disk_size
    if total > sum(usable):
        asked, total = total, sum(usable)
        logger.warning(
            "Strata: disk_size is %s, but there is room for %s", *map(format_size, (asked, total))
        )
    for catalog, room in zip(catalogs, usable, strict=True):
        catalog.folder.limit = total * room // sum(usable)
    return max(0, total - len(catalogs) * FOLDER_OVERHEAD_BYTES)


def _describe(root: Path, gds_refusal: str | None) -> str:
    if not gds_refusal:
        return f"{root} by GPUDirect Storage (proved by a round trip)"
    if direct_refusal := probe_direct(str(root)):
        return f"{root} by buffered I/O (no O_DIRECT: {direct_refusal}; no GDS: {gds_refusal})"
    return f"{root} by O_DIRECT (no GDS: {gds_refusal})"
