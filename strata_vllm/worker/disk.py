"""The disk tier of one rank: its drives, their budgets and the staging window."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from strata_vllm import logger
from strata_vllm.config import ConfigError, Settings, format_size
from strata_vllm.device import Device, Event
from strata_vllm.device.pages import SECTOR, Buffer, PageMap, round_up
from strata_vllm.protocol import Found, Lost, Plan, Read, Write
from strata_vllm.storage import gds
from strata_vllm.storage.dram import PinnedMemory
from strata_vllm.storage.extent import MAX_BLOCKS, MAX_KEY_BYTES, MAX_MODEL_NAME, FileId, Header
from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES, make_folder
from strata_vllm.storage.posix import probe_direct
from strata_vllm.worker.catalog import Catalog
from strata_vllm.worker.drive import Drive, Writing
from strata_vllm.worker.lanes import Lane, Reader, Route
from strata_vllm.worker.tally import Tally
from strata_vllm.worker.transfer import Transfer

_DEFAULT_SHARE = 0.8
# Past this, the server starts and the rest of the headers follow while it serves.
_OPEN_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Shelf:
    """Whose files these are."""

    namespace: str
    model: str
    shard: int
    shards: int
    # False for a rank whose KV is identical to another's: it only reads.
    writes: bool
    block_tokens: dict[int, int]


class Disk:
    def __init__(
        self,
        settings: Settings,
        shelf: Shelf,
        device: Device,
        gpu: dict[int, PageMap],
        dram: dict[int, PageMap],
        tally: Tally,
    ) -> None:
        self._shelf, self._gpu, self._dram = shelf, gpu, dram
        largest_page = max(max(pages.page_bytes, default=0) for pages in gpu.values())
        self._chunk_bytes = round_up(max(settings.chunk_size, largest_page))
        shard = shelf.shard if shelf.writes else None
        catalogs = [
            Catalog(Path(path), shelf.namespace, shard, tally) for path in settings.disk_path
        ]
        self.capacity_bytes = _set_limits(catalogs, settings.disk_size)
        refusals = [_why_not_gds(settings, path, device) for path in settings.disk_path]

        per_drive = max(2, settings.staging_size // self._chunk_bytes // len(catalogs))
        lane_bytes, count = self._chunk_bytes + 3 * SECTOR, per_drive * len(catalogs)
        self._window = PinnedMemory(device, count, lane_bytes)
        gpu_window = None if all(refusals) else _gpu_window(device, count * lane_bytes)
        lanes = []
        for at in range(0, count * lane_bytes, lane_bytes):
            host, size = self._window.buffer, lane_bytes - SECTOR
            on_gpu = _part(gpu_window, at, size) if gpu_window else None
            lanes.append(
                Lane(_part(host, at, size), on_gpu, device.stream(), host.address + at + size)
            )

        self.drives, self.paths = [], []
        for number, (catalog, refusal) in enumerate(zip(catalogs, refusals, strict=True)):
            own = lanes[number * per_drive :][:per_drive]
            self.drives.append(Drive(catalog, own, self._chunk_bytes, not refusal, tally))
            self.paths.append(_describe(catalog.folder.root, refusal))
            catalog.start()

    def max_extent_blocks(self, page_bytes: list[int]) -> int:
        """So many that one layer, and the header too, is one write."""
        header_bytes = 2 * (8 * len(page_bytes) + MAX_KEY_BYTES)
        return min(MAX_BLOCKS, self._chunk_bytes // max([header_bytes, *page_bytes]))

    def everything(self, again: bool) -> list[Found | Lost]:
        """Waits for the headers of all this rank's files."""
        for drive in self.drives if again else ():
            drive.catalog.retell()
        deadline = time.monotonic() + _OPEN_TIMEOUT_S
        for drive in self.drives:
            drive.catalog.caught_up.wait(deadline - time.monotonic())
        return self.news()

    def news(self) -> list[Found | Lost]:
        queues = [drive.catalog.news for drive in self.drives]
        return [queue.popleft() for queue in queues for _ in range(len(queue))]

    def do_chores(self, plan: Plan) -> None:
        if not (self._shelf.writes and (plan.deletes or plan.touches)):
            return
        # Every shard, so that this rank's next write need not wait for the others to make room.
        shards = range(self._shelf.shards)
        doomed = [str(FileId(n, self._shelf.namespace, s)) for n in plan.deletes for s in shards]
        for drive in self.drives:
            drive.catalog.delete(doomed)
            for name, used_at in plan.touches.items():
                drive.catalog.touch(str(self._file_id(name)), used_at)

    def read(self, transfer: Transfer, reads: list[Read], to_gpu: bool) -> None:
        readers: dict[Drive, list[Reader]] = {}
        for read in reads:
            file_id = self._file_id(read.name)
            name = str(file_id)
            # A rank that only reads may hear of a file before it has listed it.
            places = [drive for drive in self.drives if name in drive.catalog.folder] or self.drives
            paths = [drive.catalog.folder.path(name) for drive in places]
            route = self._route(places[0], read.group, to_gpu)
            if route.pages.page_bytes:
                readers.setdefault(places[0], []).append(Reader(read, file_id, paths, route))
        for drive, own in readers.items():
            drive.read(transfer, own)

    def write(self, transfer: Transfer, job: Write, after: Event | None) -> None:
        if not (drives := [drive for drive in self.drives if drive.writable]):
            transfer.fail()
            return
        # The least full, which makes equal drives take turns and so share every long read.
        drive = min(drives, key=_fill)
        shelf, route = self._shelf, self._route(drive, job.group, job.from_gpu)
        page_bytes = route.pages.page_bytes
        header = Header(
            namespace=shelf.namespace,
            model=shelf.model[-MAX_MODEL_NAME:],
            shard=shelf.shard,
            group=job.group,
            block_tokens=shelf.block_tokens[job.group],
            start=job.start,
            blocks=len(job.keys),
            page_bytes=page_bytes,
            keys=b"".join(job.keys),
            checksums=bytes(8 * len(job.keys) * len(page_bytes)),
        )
        drive.write(Writing(transfer, job, header, route, after))

    def close(self) -> None:
        for drive in self.drives:
            drive.close()
        self._window.close()

    def _file_id(self, name: str) -> FileId:
        return FileId(name, self._shelf.namespace, self._shelf.shard)

    def _route(self, drive: Drive, group: int, on_gpu: bool) -> Route:
        pages = (self._gpu if on_gpu else self._dram)[group]
        return Route(pages, on_gpu, on_gpu and drive.gds, drive.on_direct_refusal)


def _fill(drive: Drive) -> float:
    folder = drive.catalog.folder
    return (folder.used + drive.queued_write_bytes) / max(folder.limit, 1)


def _part(buffer: Buffer, at: int, size: int) -> Buffer:
    return Buffer(buffer.address + at, buffer.data[at : at + size])


def _set_limits(catalogs: list[Catalog], disk_size: int | None) -> int:
    """Shares the budget in proportion to each folder's room. Returns what is left for extents."""
    rooms, devices = [], []
    for folder in (catalog.folder for catalog in catalogs):
        try:
            make_folder(folder.root, parents=True)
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


def _why_not_gds(settings: Settings, path: str, device: Device) -> str | None:
    if settings.io == "posix":
        return "io is posix"
    refusal = gds.probe(path, device.index if device.is_gpu else None)
    if refusal and settings.io == "gds":
        raise ConfigError(
            f"Strata's io is gds, but GPUDirect Storage does not work in {path}: {refusal}. "
            "Run `strata doctor` on it, or set io to auto."
        )
    return refusal


def _gpu_window(device: Device, size: int) -> Buffer:
    window = device.buffer(size)
    try:
        gds.register(window.data)
    except gds.GdsRefused as error:
        logger.warning("Strata: GDS goes through cuFile's own buffers: %s", error)
    return window


def _describe(root: Path, gds_refusal: str | None) -> str:
    if not gds_refusal:
        return f"{root} by GPUDirect Storage (proved by a round trip)"
    if direct_refusal := probe_direct(str(root)):
        return f"{root} by buffered I/O (no O_DIRECT: {direct_refusal}; no GDS: {gds_refusal})"
    return f"{root} by O_DIRECT (no GDS: {gds_refusal})"
