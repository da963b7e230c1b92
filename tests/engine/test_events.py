"""KV events, as a router hears them over ZeroMQ."""

import contextlib
import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from harness import Server, models
from harness.strata import count, settle, strata, wait_until
from strata_vllm.cache.engine import CacheGroup, EngineConfig
from strata_vllm.cache.extent import Usage
from strata_vllm.cache.manager import CacheManager
from strata_vllm.cache.policies.flat import FlatPolicy
from strata_vllm.protocol import FileAdded, FileDeleted, extent_name, new_counts
from strata_vllm.scheduler.request import Request
from strata_vllm.vllm_compat import events as module

BLOCK = 16
FIELDS = ("block_size", "lora_id", "lora_name", "kv_cache_spec_kind")
FIELDS += ("kv_cache_spec_sliding_window",)


class Router:
    """Keeps what llm-d's index keeps: for each medium, a count of each block's stores."""

    def __init__(self):
        self.held = {medium: Counter() for medium in ("GPU", "CPU", "STORAGE")}
        # By medium and block, the last thing said of it that came with tokens.
        self.said = {medium: {} for medium in self.held}
        self.removed = Counter()
        self.clears = 0

    def hear(self, event):
        if event["type"] == "AllBlocksCleared":
            self.clears += 1
            for table in (*self.held.values(), *self.said.values()):
                table.clear()
            return
        medium, hashes = event["medium"], event["block_hashes"]
        blocks = Counter((event["group_idx"], block) for block in hashes)
        if event["type"] == "BlockRemoved":
            assert medium == "GPU" or blocks <= self.held[medium], "removed but never stored"
            self.held[medium] -= blocks
            self.removed[medium] += len(blocks)
            return
        self.held[medium] += blocks
        size, parents = event["block_size"], [event["parent_block_hash"], *hashes]
        # The GPU's events for a window leave out the hashes of blocks that it has passed.
        for at, block in enumerate(blocks if len(event["token_ids"]) == size * len(hashes) else ()):
            self.said[medium][block] = {name: event.get(name) for name in FIELDS} | {
                "parent": parents[at],
                "tokens": event["token_ids"][at * size : (at + 1) * size],
                "extra_keys": event["extra_keys"][at],
                "lookahead": event.get("lookahead_token_ids") and event["lookahead_token_ids"][at],
            }

    def chain(self, medium, prompt):
        """The prompt's leading blocks in the medium, found by tokens alone."""
        children = {
            (said["parent"], tuple(said["tokens"])): block
            for block, said in self.said[medium].items()
            if self.held[medium][block] and said["kv_cache_spec_kind"] == "full_attention"
        }
        found = []
        for at in range(0, len(prompt), BLOCK):
            key = (found[-1][1] if found else None, tuple(prompt[at : at + BLOCK]))
            if key not in children:
                break
            found.append(children[key])
        return found


class Subscriber(Router):
    def __init__(self, socket):
        super().__init__()
        self._socket = socket

    def until(self, condition):
        def heard():
            while self._socket.poll(0):
                for event in msgspec.msgpack.decode(self._socket.recv_multipart()[2])[1]:
                    self.hear(event)
            return condition()

        wait_until(heard)


@contextlib.contextmanager
def serving(model, settings, *args):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        # vLLM connects to an address that has no wildcard.
        endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
        args = ["--block-size", BLOCK, "--kv-events-config", config, *args]
        # Without a seed, xxhash gives other block hashes at each start.
        server = Server(model, strata(**settings), args, {"PYTHONHASHSEED": "0"})
        with contextlib.ExitStack() as running, ThreadPoolExecutor(1) as pool:
            # The disk is announced at the start, and a subscription travels only during a poll.
            started = pool.submit(running.enter_context, server)
            while not wait([started], 0.01).done:
                socket.poll(0)
            started.result()
            yield server, Subscriber(socket)


@pytest.fixture(scope="module")
def live(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with serving(llama, {"dram_size": "4MiB", "disk_size": "8MiB", "disk_path": folder}) as pair:
        yield pair


def store(server, router, prompt, **extra):
    server.complete(prompt, 1, **extra)
    router.until(lambda: len(router.chain("STORAGE", prompt)) == len(prompt) // BLOCK)
    return router.chain("STORAGE", prompt)


def test_both_tiers_say_what_the_gpu_says(live):
    server, router = live
    blocks = store(server, router, models.prompt(200, 1), cache_salt="tenant")
    assert router.said["CPU"][blocks[0]]["extra_keys"] == ["tenant"]
    for block in blocks:
        assert router.said["CPU"][block] == router.said["STORAGE"][block]
        assert router.said["CPU"][block] == router.said["GPU"][block]


def test_tiers_are_announced_again_after_the_gpu_is_cleared(live):
    server, router = live
    prompt, clears = models.prompt(200, 2), router.clears
    blocks = store(server, router, prompt)
    server.reset_gpu_cache()
    server.complete([5], 1)
    router.until(lambda: router.clears > clears)
    assert router.chain("GPU", prompt) == []
    assert router.chain("CPU", prompt) == router.chain("STORAGE", prompt) == blocks
    assert set(router.held["STORAGE"].values()) == {1}


def test_evictions_are_announced(live):
    server, router = live
    for seed in range(10, 18):
        server.complete(models.prompt(330, seed), 1)
        settle(server)
    block_bytes = BLOCK * 4 * 2 * 2 * 64 * 4  # layers, K and V, heads, head size, float32
    in_dram = count(server, "used_bytes", tier="dram") / block_bytes
    router.until(lambda: router.held["CPU"].total() == in_dram and router.removed["STORAGE"])
    assert router.removed["CPU"] and router.held["STORAGE"].total() * block_bytes <= 8 << 20


@pytest.mark.slow
def test_files_found_at_start_are_announced_and_then_described(tmp_path):
    """With a window group, an adapter's salted keys, and hashes of another length."""
    model = models.gemma3(tmp_path / "model")
    adapter = models.lora(tmp_path / "adapter", model)
    args = ["--enable-lora", "--lora-modules", f"tuned={adapter}"]
    args += ["--prefix-caching-hash-algo", "xxhash"]
    settings, prompt = {"dram_size": "64MiB", "disk_path": tmp_path / "cache"}, models.prompt(300)
    with serving(model, settings, *args) as (server, first):
        blocks = store(server, first, prompt, model="tuned")
        first.until(lambda: first.held["STORAGE"] == first.held["CPU"])
    full = blocks[0][0]
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 128}
    for (group, block), said in first.said["STORAGE"].items():
        assert said == first.said["GPU"][full, block] | ({} if group == full else window)
    assert {said["lora_name"] for said in first.said["STORAGE"].values()} == {"tuned"}
    assert len({group for group, _ in first.held["STORAGE"]}) == 2

    with serving(model, settings, *args) as (server, second):
        server.complete([5], 1)
        second.until(lambda: second.held["STORAGE"] == first.held["STORAGE"])
        assert not second.said["STORAGE"]
        assert store(server, second, prompt, model="tuned") == blocks
        assert second.held["STORAGE"] == first.held["STORAGE"]
        assert second.said["STORAGE"].items() <= first.said["STORAGE"].items()


class Bench:
    """`KvEvents` over a real cache that has only a disk. The test plays the workers."""

    def __init__(self, lookahead=0):
        self.group = CacheGroup(0, BLOCK, slot_bytes=1, disk_block_bytes=1)
        engine = EngineConfig([self.group], BLOCK, 100, 100)
        self.cache = CacheManager(engine, FlatPolicy, Usage((0, 100)), 1, new_counts())
        self.saver, self.requests, self.router = SimpleNamespace(), {}, Router()
        pool = SimpleNamespace(
            num_hash_lookahead_tokens=lookahead, generate_event_extra_keys=lambda *_: (None, 0)
        )
        manager = SimpleNamespace(
            block_pool=pool, kv_cache_event_metadata=[("full_attention", None)], take_events=list
        )
        self.events = module.KvEvents(self, manager, self.requests, "sha256")

    def request(self, tokens, digest=b""):
        ends = range(BLOCK, len(tokens) + 1, BLOCK)
        hashes = [hashlib.sha256(repr(tokens[:end]).encode()).digest() for end in ends]
        request = Request(hashes, len(tokens), digest, id="r")
        self.requests["r"] = SimpleNamespace(all_token_ids=tokens, lora_request=None), request
        self.cache.on_new_request(request, [])
        self.events.on_admitted(request, [self.group])
        return request

    def start_write(self, request, first, stop):
        write = self.cache.reserve(request, self.group, first, stop)
        self.saver.on_create(write.extent, request)
        return write

    def find_file(self, request, first, stop):
        keys = request.hashes[first:stop]
        name = extent_name(0, first, len(keys), keys[-1])
        self.cache.on_file_event(FileAdded(name, 0, 0, 0, first, 32, b"".join(keys), 0), 0)
        return name

    def store(self, request, first, stop):
        write = self.start_write(request, first, stop)
        name = self.find_file(request, first, stop)
        self.cache.complete(write, ok=True)
        return name

    def step(self):
        for event in msgspec.to_builtins(self.events.take()):
            self.router.hear(event)
        return self.router.held["STORAGE"].total()


def test_nothing_is_kept_of_extents_that_left_or_never_arrived():
    bench = Bench()
    request = bench.request(models.prompt(64))
    stored, dropped = bench.store(request, 0, 2), bench.start_write(request, 2, 4)
    assert bench.step() == 2
    assert not bench.events.behind
    bench.cache.on_file_event(FileDeleted(stored, 0, 0), 0)
    bench.cache.complete(dropped, ok=False)
    assert bench.step() == 0
    assert not bench.events._records and not bench.events._due


def test_a_request_describes_only_the_blocks_that_it_shares():
    bench, prompt = Bench(), models.prompt(64)
    bench.find_file(bench.request(prompt), 0, 4)
    assert bench.step() == 4
    assert not bench.router.said["STORAGE"]
    bench.request(prompt[:32] + models.prompt(32, 1))
    assert bench.step() == 4
    assert len(bench.router.said["STORAGE"]) == len(bench.router.chain("STORAGE", prompt)) == 2


def test_blocks_of_replaced_weights_are_withdrawn_until_those_return():
    bench, prompt = Bench(), models.prompt(64)
    bench.store(bench.request(prompt), 0, 4)
    assert bench.step() == 4
    bench.request(prompt, digest=b"new weights")
    assert bench.step() == 0
    bench.request(prompt)
    assert bench.step() == 4


def test_a_backlog_is_spread_over_steps(monkeypatch):
    monkeypatch.setattr(module, "_BLOCKS_PER_STEP", 2)
    bench = Bench()
    request = bench.request(models.prompt(64))
    for first in (0, 2):
        bench.store(request, first, first + 2)
    assert (bench.step(), bench.events.behind) == (2, True)
    assert (bench.step(), bench.events.behind) == (4, False)


def test_tokens_that_a_drafter_hashes_follow_each_block():
    bench, prompt = Bench(lookahead=1), models.prompt(50)
    bench.store(bench.request(prompt), 1, 3)
    bench.step()
    said = bench.router.said["STORAGE"].values()
    assert [block["lookahead"] for block in said] == [[prompt[32]], [prompt[48]]]
