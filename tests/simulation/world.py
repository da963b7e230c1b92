"""Random setups, random schedules on them, and what must hold after each."""

import contextlib
import functools
import random
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from vllm.v1.request import RequestStatus

from strata_vllm.scheduler import cohorts, planner
from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES
from strata_vllm.vllm_compat import scheduler as adapter
from tests.simulation.engine import Engine, Setup
from tests.simulation.faulty_disk import FaultyDisk
from tests.simulation.model import BLOCK, SHAPES
from tests.simulation.runtime import Runtime

SCHEDULES_PER_SEED = 25


class World:
    def __init__(self, setup, rng, model, root, patch):
        self.setup, self.rng, self._model, self.root = setup, rng, model, root
        self.runtime = Runtime(rng)
        self.runtime.install(patch)
        self.disk = FaultyDisk(self.runtime, root, patch)
        clocked = functools.partial(planner.Planner, clock=lambda: self.runtime.now)
        patch.setattr(adapter, "Planner", clocked)
        patch.setattr(cohorts, "LEAST_SHARED_TOKENS", 2 * BLOCK)
        self.seen, self._requests, self._histories = Counter(), 0, []
        self.engine = Engine(setup, self.runtime, model, root)

    def ask(self, prompt, new_tokens=1, **params):
        self._requests += 1
        return self.engine.add(str(self._requests), prompt, new_tokens, **params)

    def serve(self, prompt, new_tokens=1):
        """Serves one request on an empty GPU cache, and returns the tokens loaded by tier."""
        assert self.engine.scheduler.reset_prefix_cache()
        before = {tier: self.count("hit_tokens", tier) for tier in ("dram", "disk")}
        request = self.ask(prompt, new_tokens)
        self.engine.run()
        assert self.answered(request)
        self.check_books()
        hits = {tier: self.count("hit_tokens", tier) - was for tier, was in before.items()}
        return {} if request.has_failed_kv_load else {t: n for t, n in hits.items() if n}

    def answered(self, request):
        engine = self.engine
        return engine.answers[request.request_id] == engine.truths[request.request_id].answer

    def count(self, name, label=""):
        return self.engine.planner.counts.get((name, label), 0)

    def step_until(self, condition):
        while not condition():
            assert self.engine.busy, "the engine has nothing more to do"
            self.engine.step()

    def restart(self):
        self.tally()
        self.runtime.kill_threads()
        self.engine = Engine(self.setup, self.runtime, self._model, self.root)

    def tally(self):
        self.seen.update({key: n for key, n in self.engine.planner.counts.items() if n})
        self.engine.planner.counts.clear()

    def run_schedule(self):
        """A few overlapping requests, with hang-ups and faults between their steps."""
        rng = self.rng
        self._between_schedules()
        engine, requests, aborted = self.engine, [], self.engine.aborted
        # Long answers outgrow a small pool, and are preempted.
        lengths = (18, 34, 50) if rng.random() < 0.06 else (1, 1, 1, 2, 2, 3, 3, 18)
        for _ in range(rng.randint(1, 4)):
            requests.append(self._random_request(rng.choice(lengths)))
            for _ in range(rng.choice((0, 0, 0, 1, 2, 4))):
                engine.step()
            if rng.random() < 0.15:
                victim = rng.choice(requests)
                self.seen["aborted", victim.status.name] += 1
                engine.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
                aborted.add(victim)
            if self.setup.running_resets and rng.random() < 0.3:
                self.seen.update(("reset", request.status.name) for request in requests)
                engine.reset_running_requests()
            if self.setup.fault_tolerance and rng.random() < 0.2:
                engine.fail_step()
        if rng.random() < 0.01:
            self.restart()
            return
        engine.run()
        for request in requests:
            answer = engine.answers[request.request_id]
            assert request in aborted or self.answered(request), "an answer is cut short"
            self._histories = [*self._histories[-5:], [*request.prompt_token_ids, *answer]]
            self.seen["preempted", ""] += request.num_preemptions
        self.check_books()

    def check_books(self):
        engine, books = self.engine, self.engine.planner
        tiers, extents = books.tiers, list(books.index.by_name.values())
        pool = engine.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == self.setup.gpu_blocks - 1, "GPU blocks leak"
        slots = [*tiers.free_slots, *(slot for extent in extents for slot in extent.slots)]
        assert sorted(slots) == list(range(self.setup.slots)), "slots leak or are shared"
        assert not any(e.pins or e.incoming or e.writing for e in extents), "a pin leaks"
        assert all(e.on_disk or len(e.slots) == len(e.keys) for e in extents), "an empty extent"
        assert tiers.disk_used == sum(e.disk_bytes for e in extents if e.on_disk), "bytes leak"
        assert not (books.loads.parked or books.loads._claims or books.prefetcher.held_slots)
        assert not (books.prefilling or books._live or engine.connector._scheduler.requests)
        assert not any(worker._open for worker in engine.workers)
        assert not books.counts.get(("errors", "device")), "a thread raised"
        assert self.disk.used_bytes() <= self.setup.disk_bytes, "the disk is over budget"

    def _between_schedules(self):
        rng, engine = self.rng, self.engine
        if self.setup.disk_bytes:
            self.disk.pick_trouble()
            if rng.random() < 0.25:
                self.disk.damage()
        chance = rng.random()
        if chance < 0.01:
            engine.weights += 1
        if chance < 0.5:
            assert engine.scheduler.reset_prefix_cache(reset_connector=rng.random() < 0.02)
        elif chance < 0.53:
            self.restart()
        elif chance < 0.58:
            self.runtime.sleep(rng.choice((1, 1, 1, 31)))

    def _random_request(self, new_tokens):
        rng = self.rng
        prompt = rng.choice([[], *self._histories, *self._histories[-1:] * 3])
        if prompt and rng.random() < 0.3:
            prompt = prompt[: rng.randint(1, len(prompt))]
        more = rng.choice((0, 1, 1, 20, 40)) if prompt else rng.randint(1, 160)
        prompt = [*prompt, *(rng.randrange(10, 400) for _ in range(more))][:200]
        self._histories.append(prompt)
        extra = rng.choices(
            [{}, {"skip_reading_prefix_cache": True}, _store_at_most(rng.choice((0, 40)))],
            (30, 1, 1),
        )[0]
        return self.ask(prompt, new_tokens, priority=rng.randrange(3), **extra)


def _store_at_most(tokens):
    return {"extra_args": {"kv_transfer_params": {"max_offload_tokens": tokens}}}


def random_setup(rng):
    shape, ranks = rng.choice([*SHAPES, "full"]), rng.choice((1, 1, 2))
    drives, slots = rng.choice((1, 1, 2)), rng.choice((0, 6, 24, 96))
    extent_bytes = rng.choice((0, 400_000, 4_000_000) if slots else (400_000, 4_000_000))
    return Setup(
        shape=shape,
        ranks=ranks,
        identical_ranks=ranks > 1 and shape == "mla_with_indexer",
        gpu_blocks=rng.choice((17, 24, 64)) * len(SHAPES[shape]),
        slots=slots,
        disk_bytes=extent_bytes and extent_bytes + drives * FOLDER_OVERHEAD_BYTES,
        drives=drives,
        max_requests=rng.choice((1, 2, 8)),
        step_tokens=rng.choice((64, 512, 512)),
        chunk_tokens=rng.choice((0, 0, 0, 48)),
        prefix_caching=shape == "mamba" or rng.random() < 0.85,
        overlap=rng.random() < 0.8,
        policy=rng.choice(("fcfs", "fcfs", "priority")),
        placement=rng.choice(("tiered", "tiered", "flat")),
        layerwise=rng.choice(("auto", "always", "never")),
        coalesce=rng.random() < 0.9,
        token_s=rng.choice((1e-5, 1e-3, 1e-3)),
    )


@contextlib.contextmanager
def open_world(model, setup=None, seed=0):
    rng = random.Random(seed)
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir=memory) as root:
        world = World(setup or random_setup(rng), rng, model, Path(root), patch)
        try:
            yield world
        except Exception as error:
            error.add_note(f"seed {seed}: {world.setup}")
            raise
        finally:
            world.runtime.kill_threads()


def run_seed(model, seed, setup=None):
    """Returns counts of what the schedules met."""
    with open_world(model, setup, seed) as world:
        for _ in range(SCHEDULES_PER_SEED):
            world.run_schedule()
        world.tally()
        return world.seen
