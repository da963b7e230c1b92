"""The read pipeline through the CUDA code: its cost on the host, and the order of its work.

On the stand-in driver the link, the drive and the kernels take their time and move no bytes, so
the figures are emulated: `python -m tests.stand_in python -m benchmarks.pipeline`.
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import report, transfers
from harness import has_gpu, on_stand_in
from harness.rig import Rig, load, reads_of
from strata_vllm.config import GIB, MIB
from strata_vllm.device.pages import host_buffer
from strata_vllm.protocol import Copy, Load
from strata_vllm.worker.scatter import Scatter
from tests.stand_in import controls, kernels, tensors

LINK_BYTES_PER_S, DRIVE_BYTES_PER_S = 50e9, 12e9
# How long one attention kernel of a long prefill keeps every SM.
KERNEL_GAP_S = 0.015
LAYERS, CHUNK_BYTES = 32, 8 * MIB

Row = dict[str, Any]


def paced(kernel_gap_s: float = 0) -> contextlib.AbstractContextManager[object]:
    if not on_stand_in():
        return contextlib.nullcontext()
    return controls.paced(
        link_bytes_per_s=LINK_BYTES_PER_S,
        drive_bytes_per_s=DRIVE_BYTES_PER_S,
        kernel_gap_s=kernel_gap_s,
        skips_bytes=True,
    )


class Prefix:
    """1 GiB in DRAM and on disk. Every load puts it in the same blocks."""

    def __init__(self, rig: Rig) -> None:
        self.rig, self._blocks = rig, list(range(rig.blocks))
        rig.run(*(writes := rig.writes(self._blocks, from_gpu=False)))
        self._writes = writes

    def load(self, tier: str, layerwise: bool = False) -> Load:
        if tier == "DRAM":
            return load([Copy(0, self._blocks, self._blocks)], layerwise=layerwise)
        return load(reads=reads_of(self._writes, self._blocks), layerwise=layerwise)

    def finish(self, jobs: int) -> None:
        ended = self.rig.finish(jobs)
        if any(done.failed for done in ended.results):
            raise RuntimeError(f"a load failed: {dict(ended.counts)}")

    def seconds_to_layer_0(self, tiers: list[str]) -> float:
        """Starts a step with a layer-wise load from each tier."""
        jobs, began = [self.load(tier, layerwise=True) for tier in tiers], time.perf_counter()
        self.rig.start(*jobs)
        self.rig.worker.wait_for_layer_load(0)
        self.rig.device.mark().synchronize()
        return time.perf_counter() - began

    def seconds_to_load(self, count: int) -> float:
        jobs, began = [self.load("disk") for _ in range(count)], time.perf_counter()
        self.rig.start(*jobs)
        self.finish(count)
        return time.perf_counter() - began


def thread_cpu_s() -> float:
    threads = (thread for thread in threading.enumerate() if thread.name.startswith("strata-"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def bare_read_cpu_s(folder: Path) -> float:
    """What a chunk's system call and its sleep cost by themselves, on as many threads."""
    fd = os.open(next(folder.glob("*/*.strata")), os.O_RDONLY | os.O_DIRECT)

    def read(buffer: Any) -> float:
        began = time.thread_time()
        for at in range(16):
            os.preadv(fd, [buffer], at * CHUNK_BYTES)
        return (time.thread_time() - began) / 16

    with ThreadPoolExecutor(8) as pool, open(fd, "rb"):
        return statistics.mean(pool.map(read, (host_buffer(CHUNK_BYTES).data for _ in range(8))))


def host_cpu(prefix: Prefix) -> Iterator[Row]:
    for name, layerwise in (("in the background", False), ("layer-wise", True)):
        jobs, before = [prefix.load("disk", layerwise) for _ in range(4)], thread_cpu_s()
        began = time.thread_time()
        prefix.rig.start(*jobs)
        starting = time.thread_time() - began
        prefix.finish(len(jobs))
        each = (starting + thread_cpu_s() - before) / (len(jobs) * GIB / CHUNK_BYTES)
        bare = bare_read_cpu_s(prefix.rig.disk_path)
        yield {"case": name, "microseconds": 1e6 * (each - bare), "with_the_read": 1e6 * each}


def busy_gpu(prefix: Prefix) -> Iterator[Row]:
    for gap_s in (0, KERNEL_GAP_S) if on_stand_in() else ():
        with paced(gap_s):
            rate = 4 * GIB / prefix.seconds_to_load(4)
        case = f"a kernel starts every {gap_s * 1e3:g} ms" if gap_s else "an idle GPU"
        yield {"case": case, "percent_of_drive": 100 * rate / DRIVE_BYTES_PER_S}


def four_loads(prefix: Prefix) -> Iterator[Row]:
    for tiers in (["DRAM"] * 4, ["disk"] * 4, ["DRAM", "DRAM", "DRAM", "disk"]):
        began = time.perf_counter()
        first = prefix.seconds_to_layer_0(tiers)
        prefix.finish(len(tiers))
        total = time.perf_counter() - began
        yield {
            "case": " and ".join(dict.fromkeys(tiers)),
            "layer_0_ms": 1e3 * first,
            "total_ms": 1e3 * total,
            "percent": 100 * first / total,
        }


def overtaking(prefix: Prefix) -> Iterator[Row]:
    """The delay of a step's first layer, as bytes of the link or drive that the two share."""
    for tier, rate in (("DRAM", LINK_BYTES_PER_S), ("disk", DRIVE_BYTES_PER_S)):
        alone = prefix.seconds_to_layer_0([tier])
        prefix.finish(1)
        prefix.rig.start(prefix.load(tier), prefix.load(tier))
        time.sleep(0.01)
        delay = prefix.seconds_to_layer_0([tier]) - alone
        prefix.finish(3)
        mib = delay * rate / MIB if on_stand_in() else None
        yield {"case": tier, "delay_ms": 1e3 * delay, "delay_mib": mib}


def few_chunks(options: argparse.Namespace) -> Iterator[Row]:
    """The CPU engine's device, with real bytes, against the rate of a paced drive."""
    for mib in (16, 32, 64, 128):
        with transfers.stored(
            [([256 << 10] * 8, None)], mib // 2, options.path, gpu=None
        ) as prefix:
            for rate in (2e9, 4e9):
                with controls.paced(drive_bytes_per_s=rate):
                    repeats, raw = 3 * options.repeats, functools.partial(float, rate)
                    yield transfers.measure(prefix, "disk to GPU", repeats, raw=raw)


PARTS = (host_cpu, busy_gpu, four_loads, overtaking)


def medians(part: Callable[[Prefix], Iterator[Row]], prefix: Prefix, repeats: int) -> list[Row]:
    return [
        {
            k: v and (v if k == "case" else statistics.median(r[k] for r in runs))
            for k, v in runs[0].items()
        }
        for runs in zip(*(list(part(prefix)) for _ in range(repeats)), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path("/var/tmp"), help="a folder on the drive")
    parser.add_argument("--page-kib", type=int, nargs="+", default=[256, 32])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if not has_gpu():
        parser.error("this needs CUDA: with no GPU, put `python -m tests.stand_in` before it")
    rows: dict[Callable[..., Any], list[Row]] = {part: [] for part in PARTS}
    with contextlib.ExitStack() as emulation:
        if on_stand_in():
            kernels.install()
            emulation.enter_context(paced())
            emulation.enter_context(
                mock.patch.object(Scatter, "_verify", _trusting(Scatter._verify))
            )
        for page_kib in options.page_kib:
            for io in ("posix", "auto"):
                with stored(options.path, page_kib << 10, io) as prefix:
                    way = "GDS" if prefix.rig.worker.disk.drives[0].gds else "O_DIRECT"
                    for part in PARTS:
                        own = medians(part, prefix, options.repeats)
                        rows[part] += [{"page_kib": page_kib, "io": way} | row for row in own]
    note = "Emulated on the stand-in driver." if on_stand_in() else "On the GPU."
    for part in filter(rows.get, PARTS):
        report.write(f"pipeline-{part.__name__}", rows[part], options.out, notes=[note])
    if on_stand_in():
        report.write("pipeline-few_chunks", list(few_chunks(options)), options.out, notes=[note])


@contextlib.contextmanager
def stored(parent: Path, page: int, io: str) -> Iterator[Prefix]:
    blocks = GIB // (LAYERS * page)
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        with tensors.TorchOnCpu() if on_stand_in() else contextlib.nullcontext():
            rig = cleanup.enter_context(Rig([[page] * LAYERS], blocks, blocks, folder, {"io": io}))
        yield Prefix(rig)


def _trusting(verify: Callable[..., None]) -> Callable[..., None]:
    """A kernel that moves no bytes gives no checksums, so each is compared with itself."""
    return lambda scatter, piece, _: verify(scatter, piece, piece.checksums)


if __name__ == "__main__":
    main()
