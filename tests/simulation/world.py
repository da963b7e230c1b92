"""One to three engines on one folder, random schedules on them, and what must always hold."""

import contextlib
import functools
import random
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from strata_vllm.storage.folder import FOLDER_OVERHEAD_BYTES
from tests.simulation import internals
from tests.simulation.engine import Engine, Setup
from tests.simulation.faulty_disk import SLOW_READS, FaultyDisk
from tests.simulation.model import SHAPES
from tests.simulation.runtime import Runtime

SCHEDULES_PER_SEED = 25


class World:
    """`ask`, `serve` and the like go to the first engine."""

    def __init__(self, setup, rng, model, root, patch):
        self.setup, self.rng, self._model, self.root = setup, rng, model, root
        self.runtime = Runtime(rng)
        self.runtime.install(patch)
        self.disk = FaultyDisk(self.runtime, root, setup.shards, patch)
        internals.install(patch, clock=lambda: self.runtime.now)
        self.split_at_random = functools.partial(internals.split_at_random, patch, rng)
        if setup.splits_at_random:
            self.split_at_random()
        self.seen, self._histories = Counter(), []
        # Until a file is damaged or erased, or the disk comes near its budget.
        self._keeps_every_file = True
        internals.watch_for_full_disk(patch, self._on_full_disk)
        self.engines = [self._start() for _ in range(setup.replicas)]

    @property
    def engine(self):
        return self.engines[0]

    def ask(self, prompt, new_tokens=1, **params):
        return self.engine.ask(prompt, new_tokens, **params)

    def serve(self, prompt, new_tokens=1):
        return self.engine.serve(prompt, new_tokens)

    def answered(self, request):
        return self.engine.answered(request)

    def count(self, name, label=""):
        return self.engine.count(name, label)

    def step_until(self, condition):
        self.engine.step_until(condition)

    def run(self):
        """Until every engine is idle."""
        self.runtime.together([engine.run for engine in self.engines])

    def idle_for(self, seconds):
        self.run()
        self.runtime.sleep(seconds)

    def restart(self, replica=0):
        """As after SIGKILL. The other engines go on."""
        self.tally(self.engines[replica])
        self.runtime.kill(self.engines[replica])
        self.engines[replica] = self._start()

    def tally(self, engine):
        engine.count("errors")
        self.seen += engine.metrics

    def run_schedule(self):
        """A few overlapping requests, each to some of the engines, with hang-ups and faults."""
        rng, replicas = self.rng, range(self.setup.replicas)
        self._between_schedules()
        # Long answers outgrow a small pool, and are preempted.
        lengths = (18, 34, 50) if rng.random() < 0.06 else (1, 1, 1, 2, 2, 3, 3, 18)
        work = {}
        for _ in range(rng.randint(1, 4)):
            prompt = self._random_prompt()
            for replica in rng.sample(replicas, rng.randint(1, len(replicas))):
                # Replicas get one prefix with different ends, so that their extents overlap.
                more = rng.choice((0, 0, 20, 40)) if work else 0
                work.setdefault(replica, []).append(
                    (self._extended(prompt, more), rng.choice(lengths))
                )
        self.runtime.together([functools.partial(self._drive, *item) for item in work.items()])
        if self._keeps_every_file:
            assert not self.disk.lost, f"files are lost to a fault that passes: {self.disk.lost}"
            self.seen["kept_every_file", "after a fault" if self.disk.fault else ""] += 1

    def recover(self):
        """Ends all faults, and waits out every pause and the time between two full scans."""
        self.disk.recover()
        for _ in range(3):
            self.idle_for(35)
            for engine in self.engines:
                engine.serve([1])

    def check_engines_know_the_folder(self):
        self.recover()
        for engine in self.engines:
            known, stored = internals.readable_extents(engine), self.disk.complete_extents()
            assert known == stored, f"{known - stored} are gone, and {stored - known} are unknown"

    def _start(self):
        return Engine(self.setup, self.runtime, self._model, self.root, self._check_disk_budget)

    def _on_full_disk(self):
        self._keeps_every_file = False

    def _check_disk_budget(self):
        if self.disk.has_grown:
            self.disk.has_grown, used = False, self.disk.used_bytes()
            assert used <= self.setup.disk_bytes, "the disk is over budget"
            budget = self.setup.disk_bytes - self.setup.drives * FOLDER_OVERHEAD_BYTES
            self._keeps_every_file &= used < budget / 4

    def _drive(self, replica, work):
        rng, engine, requests = self.rng, self.engines[replica], []
        for prompt, new_tokens in work:
            params = rng.choices(
                [{}, {"skip_reading_prefix_cache": True}, _store_at_most(rng.choice((0, 40)))],
                (30, 1, 1),
            )[0]
            requests.append(engine.ask(prompt, new_tokens, rng.randrange(3), **params))
            for _ in range(rng.choice((0, 0, 0, 1, 2, 4))):
                engine.step()
            if rng.random() < 0.15:
                victim = rng.choice(requests)
                self.seen["aborted", victim.status.name] += 1
                engine.abort(victim)
            if self.setup.running_resets and rng.random() < 0.3:
                self.seen.update(("reset", request.status.name) for request in requests)
                engine.reset_running_requests()
            if self.setup.fault_tolerance and rng.random() < 0.2:
                engine.fail_step()
        if rng.random() < 0.01:
            self.restart(replica)
            return
        engine.run()
        for request in requests:
            answer = engine.answers[request.request_id]
            assert request in engine.aborted or engine.answered(request), "an answer is cut short"
            self._histories = [*self._histories[-5:], [*request.prompt_token_ids, *answer]]
            self.seen["preempted", ""] += request.num_preemptions
        engine.check_idle()

    def _between_schedules(self):
        rng, destroys_files = self.rng, self.setup.destroys_files
        if self.setup.disk_bytes:
            self.disk.pick_fault()
            if self.setup.splits_at_random and not self.disk.fault and rng.random() < 0.5:
                self.disk.fault = SLOW_READS
            if destroys_files and rng.random() < 0.25:
                self.disk.damage()
                self._keeps_every_file = False
        for replica, engine in enumerate(self.engines):
            chance = rng.random()
            if chance < 0.01:
                engine.weights += 1
            if chance < 0.5:
                erases = destroys_files and rng.random() < 0.02
                self._keeps_every_file &= not erases
                assert engine.scheduler.reset_prefix_cache(reset_connector=erases)
            elif chance < 0.5 + 0.03 / len(self.engines):
                self.restart(replica)
        if rng.random() < 0.05:
            self.runtime.sleep(rng.choice((1, 1, 1, 31)))

    def _random_prompt(self):
        rng = self.rng
        prompt = rng.choice([[], *self._histories, *self._histories[-1:] * 3])
        if prompt and rng.random() < 0.3:
            prompt = prompt[: rng.randint(1, len(prompt))]
        more = rng.choice((0, 1, 1, 20, 40)) if prompt else rng.randint(1, 160)
        self._histories.append(self._extended(prompt, more))
        return self._histories[-1]

    def _extended(self, prompt, tokens):
        return [*prompt, *self.rng.choices(range(10, 400), k=tokens)][:200]


def _store_at_most(tokens):
    return {"extra_args": {"kv_transfer_params": {"max_offload_tokens": tokens}}}


def random_setup(rng, replica_choices=(1, 1, 2, 2, 3)):
    shape, ranks = rng.choice([*SHAPES, "full"]), rng.choice((1, 1, 2))
    drives, slots = rng.choice((1, 1, 2)), rng.choice((0, 6, 24, 96, 256))
    replicas = rng.choice(replica_choices)
    sizes = 400_000, 4_000_000, 40_000_000
    extent_bytes = rng.choice((0, *sizes) if slots and replicas == 1 else sizes)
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
        replicas=replicas,
        destroys_files=rng.random() < (0.2 if extent_bytes == sizes[-1] else 0.8),
        splits_at_random=rng.random() < 0.7,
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
            world.runtime.kill()
            world.disk.close()


def run_seed(model, seed, setup=None):
    """Returns counts of what the schedules met."""
    with open_world(model, setup, seed) as world:
        for _ in range(SCHEDULES_PER_SEED):
            world.run_schedule()
        # For a few seeds only, since a long wait is many scans of the folder.
        if world.setup.disk_bytes and not (world.setup.destroys_files or seed % 4):
            world.check_engines_know_the_folder()
        for engine in world.engines:
            world.tally(engine)
        return world.seen
