"""Each route of the real worker against the raw limit, measured in turns with it.

Runs on the GPU if there is one. If not, "GPU" below is plain memory and the figures are the CPU's.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import report
from harness import has_gpu
from harness.rig import Rig, load, moved, reads_of, save
from strata_vllm.config import GIB, MIB, parse_size
from strata_vllm.device.pages import host_buffer, page_table
from strata_vllm.protocol import Copy, Direction, Job, Prefetch
from strata_vllm.storage.rates import drive_rates, link_rates

KIB = 1 << 10
BLOCK_TOKENS = 64
DEVICE = "cuda" if has_gpu() else "cpu"
LAYERS = 32 if has_gpu() else 8
# By cache group: each layer's page bytes, and the blocks that a resume reads (None for all).
Shape = list[tuple[list[int], int | None]]
FAMILIES: dict[str, Shape] = {
    "full attention (Llama 8B)": [([256 * KIB] * 32, None)],
    "sliding window (Gemma 3 27B)": [([512 * KIB] * 10, None), *[([512 * KIB] * 10, 16)] * 5],
    "Mamba (Qwen3-Next)": [([1088 * KIB] * 12, None), *[([1088 * KIB] * 12, 1)] * 3],
    "MLA with indexer (DeepSeek V3.2)": [([73728, 8448] * 61, None)],
}


class Prefix:
    """One prefix in scattered GPU blocks, in DRAM and on disk."""

    def __init__(self, rig: Rig, counts: list[int], folder: Path) -> None:
        self.rig, self.folder = rig, folder
        self.size = sum(n * sum(pages) for n, pages in zip(counts, rig.groups, strict=True))
        rng, slots = random.Random(0), iter(range(sum(counts)))
        self.copies = [
            Copy(group, [next(slots) for _ in range(n)], rng.sample(range(rig.blocks), n))
            for group, n in enumerate(counts)
        ]
        for layer in (kv for group in rig.kv for kv in group):
            layer.view(torch.int64).random_()
        rig.run(*self.jobs("GPU to DRAM"))
        rig.run(*self.jobs("DRAM to disk"))
        self._sink = [host_buffer(8 * MIB).data for _ in range(12)]

    def jobs(self, route: str) -> list[Job]:
        rig, copies, layerwise = self.rig, self.copies, route.endswith("layer-wise")
        if route == "GPU to DRAM":
            return [save(c.slots, c.blocks, c.group) for c in copies]
        if route.startswith("DRAM to GPU"):
            return [load(copies, layerwise=layerwise)]
        on_gpu = "GPU" in route
        places = [(c.group, c.blocks if on_gpu else c.slots) for c in copies]
        writes = [(rig.writes(own, group, on_gpu), own) for group, own in places]
        if route.endswith("to disk"):
            return [job for jobs, _ in writes for job in jobs]
        reads = [read for jobs, own in writes for read in reads_of(jobs, own)]
        return [load(reads=reads, layerwise=layerwise)] if on_gpu else [*map(Prefetch, reads)]

    def rate(self, route: str, between_polls: Callable[[], object]) -> tuple[float, float]:
        """Bytes a second, and the bytes read from disk for each byte needed."""
        jobs = self.jobs(route)
        if route.endswith("to disk"):
            for path in self.folder.glob("*/*.strata"):
                path.unlink()
            os.sync()
        began = time.perf_counter()
        self.rig.start(*jobs)
        done = self.rig.finish(len(jobs), between_polls)
        if route.endswith("to disk"):
            os.sync()  # as the raw write does
        seconds = time.perf_counter() - began
        if any(answer.failed for answer in done.results):
            raise RuntimeError(f"{route} failed: {dict(done.counts)}")
        return self.size / seconds, moved(done, Direction.DISK_READ).size / self.size

    def raw_rate(self, route: str) -> float:
        if route.endswith("to disk"):
            return drive_rates(self.folder, self.size, threads=4).write
        if route.startswith("disk"):
            return self._raw_read()
        if has_gpu():
            link = link_rates(size=min(self.size, GIB), repeats=2)
            return link.from_gpu if route.startswith("GPU") else link.to_gpu
        source, target = self._plain
        began = time.perf_counter()
        target[:] = source
        return len(target) / (time.perf_counter() - began)

    @functools.cached_property
    def _plain(self) -> np.ndarray:
        memory = host_buffer(2 * min(self.size, GIB)).data
        memory[:] = 1
        return memory.reshape(2, -1)

    def fio_rate(self) -> float:
        """The best of several sizes and depths."""
        files = ":".join(str(path.relative_to(self.folder)) for path in self._files())
        options = (
            "--name=raw --readonly --rw=read --direct=1 --ioengine=libaio --output-format=json"
        )
        command = ["fio", *options.split(), f"--filename={files}"]
        outputs = (
            subprocess.check_output([*command, f"--bs={kib}k", f"--iodepth={n}"], cwd=self.folder)
            for kib, n in ((512, 8), (512, 64), (2048, 8), (8192, 12))
        )
        return max(json.loads(output)["jobs"][0]["read"]["bw_bytes"] for output in outputs)

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("*/*.strata"))

    def _raw_read(self) -> float:
        """The very same files by O_DIRECT, with no checksum and no copy."""
        fds = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in self._files()]
        reads = iter([(fd, at) for fd in fds for at in range(0, os.fstat(fd).st_size, 8 * MIB)])
        with ThreadPoolExecutor(len(self._sink)) as pool:
            began = time.perf_counter()
            size = sum(
                pool.map(lambda b: sum(os.preadv(fd, [b], at) for fd, at in reads), self._sink)
            )
            seconds = time.perf_counter() - began
        for fd in fds:
            os.close(fd)
        return size / seconds


@contextlib.contextmanager
def stored(shape: Shape, blocks: int, parent: Path, gpu: int | None = 0) -> Iterator[Prefix]:
    counts = [needed or blocks for _, needed in shape]
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        Rig([pages for pages, _ in shape], max(counts), sum(counts), Path(folder), gpu=gpu) as rig,
    ):
        yield Prefix(rig, counts, Path(folder))


def measure(
    prefix: Prefix,
    route: str,
    repeats: int,
    beside: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    raw: Callable[[], float] | None = None,
) -> dict[str, Any]:
    ours, raws = [], []
    for _ in range(repeats):
        raws.append(raw() if raw else prefix.raw_rate(route))
        with beside() as work:
            rate, read = prefix.rate(route, work or (lambda: time.sleep(0.0004)))
        ours.append(rate)
    return {
        "route": route,
        "mib": round(prefix.size / MIB),
        "gb_per_s": statistics.median(ours) / 1e9,
        "raw_gb_per_s": statistics.median(raws) / 1e9,
        "percent_of_raw": round(100 * statistics.median(ours) / statistics.median(raws)),
        "read_per_byte": round(read, 3) if read else None,
    }


@contextlib.contextmanager
def busy_python() -> Iterator[None]:
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            sum(range(100))

    threading.Thread(target=spin).start()
    try:
        yield
    finally:
        stop.set()


class Decoder:
    """Stands in for decode steps: small batches through weights far larger than any cache."""

    def __init__(self) -> None:
        dtype, layers = (torch.bfloat16, 96) if has_gpu() else (torch.float32, 1)
        self._weights = torch.ones(
            (layers, 4096, 14336 if has_gpu() else 4096), dtype=dtype, device=DEVICE
        )
        self._batch = torch.ones((32 if has_gpu() else 1, 4096), dtype=dtype, device=DEVICE)
        self.seconds: list[float] = []
        for _ in range(20):
            self.step()
        self._alone_s, self.seconds = statistics.median(self.seconds), []

    def step(self) -> None:
        began = time.perf_counter()
        for weights in self._weights:
            output = self._batch @ weights
        output[0, 0].item()
        self.seconds.append(time.perf_counter() - began)

    def slowdown_percent(self) -> int | None:
        seconds, self.seconds = self.seconds, []
        return round(100 * (statistics.mean(seconds) / self._alone_s - 1)) if seconds else None


def routes(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """One large prefix by every route, alone and in company."""
    shape = FAMILIES["full attention (Llama 8B)"]
    decoder = Decoder()
    with stored(shape, options.size // (8 * MIB), options.path) as prefix:
        reads = [f"{tier} to GPU{way}" for tier in ("DRAM", "disk") for way in ("", ", layer-wise")]
        for route in (*reads, "disk to DRAM", "GPU to DRAM"):
            yield {"beside": "nothing"} | measure(prefix, route, options.repeats)
        if shutil.which("fio"):
            row = measure(prefix, "disk to GPU", options.repeats, raw=prefix.fio_rate)
            yield {"beside": "nothing; raw is fio"} | row
        for route in ("DRAM to GPU", "disk to GPU", "GPU to DRAM"):
            yield {"beside": "busy Python"} | measure(prefix, route, options.repeats, busy_python)
            row = measure(
                prefix, route, options.repeats, lambda: contextlib.nullcontext(decoder.step)
            )
            yield {"beside": "a model"} | row | {"model_slowed_percent": decoder.slowdown_percent()}
        # Last, since a drive stays busy for a while after writes.
        for route in ("DRAM to disk", "GPU to disk"):
            yield {"beside": "nothing"} | measure(prefix, route, options.repeats)


def copy_methods() -> Iterator[str]:
    """On a GPU, forces each way in which a step's pages can cross the link in turn."""
    for name, least in ((", by DMA", 0), (", by kernel", 1 << 31)) if has_gpu() else ():
        with mock.patch("strata_vllm.device.cuda.DMA_MIN_PAGE_BYTES", least):
            yield name


def sizes(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for page in (16 * KIB, 64 * KIB, 256 * KIB, MIB):
        for tokens in (1024, 8192, 32768, 131072):
            if (blocks := tokens // BLOCK_TOKENS) * page * LAYERS > 2 * options.size:
                continue
            with stored([([page] * LAYERS, None)], blocks, options.path) as prefix:
                case = {"page_kib": page // KIB, "tokens": tokens}
                for route in ("DRAM to GPU", "GPU to DRAM", "disk to GPU"):
                    yield case | measure(prefix, route, options.repeats)
                for way in copy_methods():
                    row = measure(prefix, "DRAM to GPU, layer-wise", options.repeats)
                    yield case | row | {"route": row["route"] + way}


def families(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name, shape in FAMILIES.items():
        fixed = sum(sum(pages) * (needed or 0) for pages, needed in shape)
        blocks = max(16, (options.size - fixed) // sum(shape[0][0]))
        with stored(shape, blocks, options.path) as prefix:
            for route in ("DRAM to GPU", "disk to GPU"):
                yield {"shape": name} | measure(prefix, route, options.repeats)


def scatter(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The kernel alone, from the GPU's window into 4 MiB of scattered pages."""
    if not has_gpu():
        return
    from triton.testing import do_bench

    from strata_vllm.device.cuda import LOCAL_PROGRAMS, TILE_BYTES, CudaDevice

    stream = CudaDevice(0).stream()
    window, cache = (torch.zeros(n, dtype=torch.uint8, device=DEVICE) for n in (4 * MIB, GIB))
    for page in (16 * KIB, 256 * KIB):
        targets = np.random.default_rng(0).permutation(GIB // page)[: 4 * MIB // page]
        sources = window.data_ptr() + page * np.arange(len(targets))
        table = page_table(sources, cache.data_ptr() + page * targets, page)
        launch = functools.partial(stream._launch, table, -(-page // TILE_BYTES), LOCAL_PROGRAMS)
        with torch.cuda.stream(stream._stream):
            milliseconds = do_bench(launch)
        yield {"page_kib": page // KIB, "microseconds": milliseconds * 1e3}


PARTS = {
    routes: [report.Plot("route", "percent_of_raw", where={"beside": "nothing"})],
    sizes: [report.Plot("mib", "gb_per_s", series="route", kind="line", log_x=True)],
    families: [report.Plot("route", "gb_per_s", series="shape")],
    scatter: [],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [part.__name__ for part in PARTS]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--path", type=Path, default=Path("/var/tmp"), help="a folder on the drive")
    parser.add_argument("--size", type=parse_size, default=4 * GIB if has_gpu() else GIB)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    note = "On the GPU." if has_gpu() else "No GPU: CPU figures, with plain memory in its place."
    for part, plots in PARTS.items():
        if part.__name__ in options.parts and (rows := list(part(options))):
            report.write(f"transfers-{part.__name__}", rows, options.out, plots, [note])


if __name__ == "__main__":
    main()
