"""A full-attention model through `vllm serve`, against a server with no connector."""

import asyncio
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import Server, agree
from harness.models import prompt
from harness.strata import FaultyServer, count, flip_bit, settle, strata, wait_until
from strata_vllm.device.host import copy_pages
from strata_vllm.device.pages import page_table
from strata_vllm.storage.extent import FileId, read_header

PROMPTS = {
    "document": prompt(1025),
    "fork": prompt(600) + prompt(425, 1),
    "other": prompt(513, 2),
    "short": prompt(20, 3),
    **{n: prompt(200, 10 + n) for n in range(6)},
}
TOKEN_BYTES = 4096
BOTH_WAYS = pytest.mark.parametrize("layerwise", ["always", "never"])


@pytest.fixture(scope="module")
def plain(llama):
    with Server(llama) as server:
        return {
            name: server.complete(tokens, 8 if isinstance(name, str) else 70)
            for name, tokens in PROMPTS.items()
        }


@pytest.fixture(scope="module")
def filled(llama, plain, tmp_path_factory):
    """A folder whose server got SIGTERM the moment that it had answered."""
    folder = tmp_path_factory.mktemp("filled") / "kv"
    with Server(llama, strata(dram_size="256MiB", disk_path=folder)) as server:
        assert agree(server.complete(PROMPTS["document"]), plain["document"])
        server.complete(PROMPTS["fork"], 1)
    summary = r"Strata: DRAM 256 MiB \(268435456 bytes, 65536 tokens\); disk .* tokens\) in .* by "
    assert re.search(summary, server.log)
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return Path(shutil.copytree(filled, tmp_path / "kv"))


def replay(server, plain, name):
    """Asks with nothing on the GPU, checks the answer and returns the cached tokens."""
    server.reset_gpu_cache()
    answer = server.complete(PROMPTS[name])
    assert agree(answer, plain[name])
    return answer.cached_tokens


def largest_file(folder):
    return max(folder.glob("*/*.strata"), key=lambda path: path.stat().st_size)


@BOTH_WAYS
def test_restores_from_disk_after_a_restart_and_then_from_dram(llama, plain, folder, layerwise):
    config = strata(dram_size="256MiB", disk_path=folder, layerwise=layerwise)
    with Server(llama, config) as server:
        assert replay(server, plain, "fork") == 1024
        assert count(server, "hit_tokens", tier="disk") == 1024
        assert count(server, "bytes", route="disk_read") <= 1.05 * 1024 * TOKEN_BYTES
        assert replay(server, plain, "document") == 1024
        assert replay(server, plain, "document") == 1024
        assert count(server, "hit_tokens", tier="dram") == 576 + 1024
        assert (count(server, "stall_seconds") > 0) == (layerwise == "always")
        by_source = server.metrics()["vllm:prompt_tokens_cached_by_source_total{source=disk}"]
        assert by_source == 1024 + 448
        assert count(server, "errors") == 0


def test_sigterm_writes_what_a_full_disk_had_left_to_dram(llama, tmp_path):
    config = strata(dram_size="8MiB", disk_path=tmp_path, disk_size="14MiB")
    others = [prompt(513, 100 + n) for n in range(12)]
    with Server(llama, config) as server:
        for other in random.Random(0).choices(others, k=24):
            server.complete(other, 1)
            expected = server.complete(PROMPTS["document"], 2)
        settle(server)
        before = set(tmp_path.glob("*/*.strata"))
    assert set(tmp_path.glob("*/*.strata")) - before
    with Server(llama, config) as server:
        answer = server.complete(PROMPTS["document"], 2)
        assert answer.cached_tokens == 1024
        assert agree(answer, expected)


def poison(path):
    """Changes the KV and makes the checksums fit, as no accident would."""
    with path.open("rb") as file:
        header, size = read_header(file.fileno(), FileId.parse(path.name))
    data = np.roll(np.frombuffer(path.read_bytes()[size:], np.uint8), 4096)
    page = header.page_bytes[0]
    starts = data.ctypes.data + np.arange(0, len(data), page)
    header.checksums = copy_pages(page_table(starts, 0, page)).tobytes()
    path.write_bytes(header.encode() + data.tobytes())


@BOTH_WAYS
def test_damage_is_recomputed_and_stored_again(llama, plain, folder, layerwise):
    with Server(llama, strata(dram_size=0, disk_path=folder, layerwise=layerwise)) as server:
        for cause, damage in [
            ("bad_checksum", lambda path: flip_bit(path, path.stat().st_size - 5)),
            ("bad_header", lambda path: flip_bit(path, 100)),
            ("missing_file", Path.unlink),
        ]:
            damage(largest_file(folder))
            assert replay(server, plain, "document") == 0
            assert count(server, "errors", cause=cause) >= 1
            settle(server)
            assert replay(server, plain, "document") == 1024

        # The comparison can fail: it sees KV that is wrong in a way that no check catches.
        poison(largest_file(folder))
        server.reset_gpu_cache()
        poisoned = server.complete(PROMPTS["document"])
        assert poisoned.cached_tokens == 1024
        assert not agree(poisoned, plain["document"])


async def together(server, prompts, max_tokens=8):
    calls = (asyncio.to_thread(server.complete, tokens, max_tokens) for tokens in prompts)
    return await asyncio.gather(*calls)


async def test_requests_share_the_disk_and_never_wait_for_it(llama, plain, folder):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(40))
    args = ["--max-num-batched-tokens", 64, "--num-gpu-blocks-override", 80]
    with FaultyServer(llama, folder, args, dram_size="1MiB") as server:

        def restoring():
            return count(server, "queue_depth", queue="loads")

        server.fault("hung")
        long = asyncio.ensure_future(together(server, [PROMPTS["document"]] * 32))
        await asyncio.to_thread(wait_until, restoring)
        assert agree(server.complete(PROMPTS["short"]), plain["short"])
        assert restoring()
        server.fault("")
        assert all(agree(answer, plain["document"]) for answer in await long)
        # The document is four times dram_size.
        assert count(server, "bytes", route="disk_read") == 1024 * TOKEN_BYTES
        assert count(server, "coalesced_requests") > 0

        # A restore starts and ends within another request's prefill, which fills every step.
        server.reset_gpu_cache()
        looked_up, read = count(server, "lookup_tokens"), count(server, "bytes", route="disk_read")
        server.fault("long steps")  # or a GPU would end the prefill before the restore is sent
        prefill = asyncio.ensure_future(together(server, [prompt(3500, 4)], 1))
        await asyncio.to_thread(wait_until, lambda: count(server, "lookup_tokens") > looked_up)
        restore = asyncio.ensure_future(together(server, [PROMPTS["fork"]]))
        await asyncio.to_thread(
            wait_until, lambda: count(server, "bytes", route="disk_read") > read + 1e6
        )
        assert not prefill.done()
        server.fault("")
        await prefill
        assert agree((await restore)[0], plain["fork"])

        server.reset_gpu_cache()
        server.fault("slow 1")
        server.hang_up(PROMPTS["document"], after=lambda: wait_until(restoring))
        server.fault("")
        wait_until(lambda: not (restoring() or server.metrics()["vllm:kv_cache_usage_perc"]))
        assert replay(server, plain, "document") == 1024


async def test_preempted_requests_come_back_right(llama, plain):
    args = ["--block-size", 16, "--num-gpu-blocks-override", 58, "--max-model-len", 512]
    with Server(llama, strata(dram_size="64MiB"), args) as server:
        answers = await together(server, [PROMPTS[n] for n in range(6)], 70)
        assert all(agree(answer, plain[n]) for n, answer in enumerate(answers))
        assert server.metrics()["vllm:num_preemptions_total"] > 0
        assert count(server, "hit_tokens", tier="dram") > 0
        wait_until(lambda: not server.metrics()["vllm:kv_cache_usage_perc"])


def test_two_servers_on_one_folder_serve_each_other(llama, plain, tmp_path):
    config = strata(dram_size="64MiB", disk_path=tmp_path)
    args = ["--gpu-memory-utilization", 0.3]
    with Server(llama, config, args) as first, Server(llama, config, args) as second:
        for writer, reader, name in ((first, second, "document"), (second, first, "other")):
            assert replay(writer, plain, name) == 0
            settle(writer)
            time.sleep(2)  # the promised delay
            answer = reader.complete(PROMPTS[name])
            assert agree(answer, plain[name])
            assert answer.cached_tokens == len(PROMPTS[name]) - 1
        # Nothing that has a name in shared memory, so nothing that a kill could leave there.
        for process in psutil.Process(first.pid).children(recursive=True):
            named = [area for area in process.memory_maps() if area.path.startswith("/dev/shm/")]
            assert all(area.size < 1 << 20 for area in named)
        first.kill()
        assert replay(second, plain, "fork") == 576
        assert count(second, "errors") == 0
