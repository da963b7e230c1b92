"""What the scheduler half costs vLLM's engine loop, and how its index scales."""

import argparse
import gc
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report
from harness.rig import Rig
from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.config import GIB, MIB, Settings
from strata_vllm.protocol import FileAdded, GroupSizes, Handshake, JobResult, Report, Write
from strata_vllm.scheduler.planner import Planner
from strata_vllm.scheduler.request import Offer, Request
from strata_vllm.storage.extent import Header, layer_offsets
from strata_vllm.storage.folder import Folder

# Llama 3.1 8B.
BLOCK_TOKENS, LAYERS, BLOCK_BYTES, EXTENT_BLOCKS = 64, 32, 8 * MIB, 32
COST = GroupSizes(BLOCK_BYTES, BLOCK_BYTES, 0, EXTENT_BLOCKS)
LONG_BLOCKS = 131072 // BLOCK_TOKENS


class EmptyGpu:
    def blocks(self, request_id: str, group: int, first: int, stop: int) -> list[int]:
        return list(range(first + 1, stop + 1))

    def is_cached(self, group: int, block_hash: bytes) -> bool:
        return False

    def num_free_blocks(self) -> int:
        return 8192

    def pin(self, blocks: list[int]) -> None:
        pass

    unpin = pin

    def evict_all(self) -> None:
        pass


def planner_with(slots: int, disk_bytes: int, files: list[Any] | None = None) -> Planner:
    engine = EngineConfig(
        [CacheGroup(0, BLOCK_TOKENS)], BLOCK_TOKENS, gpu_blocks=8192, step_tokens=8192
    )
    handshake = Handshake(0, 0, slots, BLOCK_BYTES, disk_bytes, {0: COST}, files or [])
    return Planner(Settings(), engine, EmptyGpu(), [handshake], clock=lambda: 0.0)


def new_request(document: int, blocks: int = LONG_BLOCKS) -> Request:
    """With hash objects of its own, as a request fresh from vLLM has."""
    keys = random.Random(document).randbytes(32 * blocks)
    hashes = [keys[at : at + 32] for at in range(0, len(keys), 32)]
    return Request(hashes, blocks * BLOCK_TOKENS + 1, id=str(document))


def drain(planner: Planner) -> None:
    while planner.has_work:
        answers = Report()
        for job in planner.build_plan().jobs:
            answers.results.append(JobResult(job.id))
            if isinstance(job, Write):
                answers.file_events.append(
                    FileAdded(job.name, 0, 0, 0, job.start, 32, b"".join(job.keys), 0)
                )
        planner.update_from_output(answers)


def store(planner: Planner, request: Request) -> None:
    planner.on_new_request(request)
    offer = planner.lookup(request, 0, request.prompt_tokens)
    planner.update_state_after_alloc(request, offer, request.prompt_tokens, 0)
    planner.request_finished(request, request.prompt_tokens)
    drain(planner)


def milliseconds(call: Callable[..., object], *args: object) -> float:
    began = time.thread_time()
    call(*args)
    return (time.thread_time() - began) * 1e3


def admit(planner: Planner, request: Request, offer: Offer) -> None:
    planner.update_state_after_alloc(request, offer, request.prompt_tokens, offer.tokens)


def time_request(planner: Planner, documents: range) -> dict[str, float]:
    times: dict[str, list[float]] = {"arrive_ms": [], "lookup_ms": [], "admit_ms": []}
    for document in documents:
        request = new_request(document)
        tokens = request.prompt_tokens
        times["arrive_ms"].append(milliseconds(planner.on_new_request, request))
        times["lookup_ms"].append(milliseconds(planner.lookup, request, 0, tokens))
        offer = planner.lookup(request, 0, tokens)
        times["admit_ms"].append(milliseconds(admit, planner, request, offer))
        drain(planner)
        planner.request_finished(request, 0)
    medians = {name: statistics.median(values) for name, values in times.items()}
    return medians | {"hit_tokens": offer.tokens}


def lookups(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A prompt of 128K tokens."""
    for case, slots in (("DRAM hit", 64 * LONG_BLOCKS), ("disk hit", 0)):
        planner = planner_with(slots, 4096 * GIB)
        for document in range(31):
            store(planner, new_request(document))
        yield {"case": case} | time_request(planner, range(31))
    yield {"case": "miss"} | time_request(planner, range(100, 131))


def queues(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """One step, in which vLLM asks about every waiting request, each a disk hit of 32K tokens."""
    for waiting in (1, 10, 100, 1000):
        for case, documents in (
            ("one document", [0] * waiting),
            ("a document each", range(waiting)),
        ):
            planner = planner_with(8192, 8192 * GIB)
            for document in set(documents):
                store(planner, new_request(document, 512))
            files = [
                FileAdded(e.name, 0, 0, 0, e.start, 32, b"".join(e.keys), 0)
                for e in planner.cache.extents.values()
            ]
            planner = planner_with(8192, 8192 * GIB, files)
            queue = [new_request(document, 512) for document in documents]
            arrive_ms = statistics.median(milliseconds(planner.on_new_request, s) for s in queue)
            steps = [milliseconds(step, planner, queue) for _ in range(9)]
            yield {
                "case": case,
                "waiting": waiting,
                "arrive_ms": arrive_ms,
                "step_ms": statistics.median(steps),
            }


def step(planner: Planner, queue: list[Request]) -> None:
    for request in list(queue):
        if isinstance(answer := planner.lookup(request, 0, request.prompt_tokens), Offer):
            admit(planner, request, answer)
            queue.remove(request)
        else:
            planner.on_not_admitted(request, answer)
    planner.build_plan()


def index(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A start on a folder of real headers, out of the page cache. The pages are holes."""
    with tempfile.TemporaryDirectory(dir=options.path) as scratch:
        written = 0
        for blocks in options.blocks:
            for document in range(written, written := blocks // LONG_BLOCKS):
                write_headers(Folder(Path(scratch)), new_request(document))
            os.sync()
            for path in Path(scratch).glob("*/*"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                yield fresh.submit(open_folder, Path(scratch)).result()


def write_headers(folder: Folder, request: Request) -> None:
    pages, sums = [128] * LAYERS, bytes(8 * LAYERS * EXTENT_BLOCKS)
    for start in range(0, LONG_BLOCKS, EXTENT_BLOCKS):
        keys = b"".join(request.hashes[start : start + EXTENT_BLOCKS])
        header = Header("0" * 32, "", 0, 0, BLOCK_TOKENS, start, EXTENT_BLOCKS, pages, keys, sums)
        path = folder.path(str(header.file_id))
        path.parent.mkdir(exist_ok=True)
        os.truncate(
            path, path.write_bytes(header.encode()) + layer_offsets(pages, EXTENT_BLOCKS)[-1]
        )


def open_folder(path: Path) -> dict[str, Any]:
    with Rig([[128] * LAYERS], 1):  # so that compiling the kernel is not counted
        pass
    began = time.perf_counter()
    with Rig([[128] * LAYERS], 1, 0, path) as rig:
        before = psutil.Process().memory_info().rss
        planner = planner_with(0, 1 << 60, rig.handshake.file_events)
        seconds = time.perf_counter() - began
        blocks = sum(len(extent.keys) for extent in planner.cache.extents.values())
        per_block = (psutil.Process().memory_info().rss - before) / blocks
        gc.freeze()  # as vLLM does once it has started
        row = {"blocks": blocks, "open_s": seconds, "index_bytes_per_block": round(per_block)}
        return row | time_request(planner, range(31))


PARTS = {
    lookups: [report.Plot("case", "lookup_ms")],
    queues: [report.Plot("waiting", "step_ms", "case", "line", log_x=True, log_y=True)],
    index: [report.Plot("blocks", "open_s", kind="line", log_x=True, log_y=True)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [part.__name__ for part in PARTS]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--blocks", nargs="+", type=int, default=[1 << 17, 1 << 20])
    parser.add_argument("--path", type=Path, default=Path("/var/tmp"), help="a folder on the drive")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    for part, plots in PARTS.items():
        if part.__name__ in options.parts:
            rows, note = list(part(options)), str(part.__doc__)
            report.write(f"hooks-{part.__name__}", rows, options.out, plots, [note])


if __name__ == "__main__":
    main()
