"""Random schedules.

STRATA_SCHEDULES=100000 runs the full set, and STRATA_SCHEDULES=50000:100000 its second half. The
number holds for one engine and for several alike.
"""

import contextlib
import os
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from harness.models import prompt
from strata_vllm.cache.extent import DISK
from strata_vllm.cache.manager import CacheManager
from strata_vllm.scheduler.loads import Loads
from strata_vllm.scheduler.save_queue import SaveQueue
from strata_vllm.vllm_compat.block_pool import VllmPool
from strata_vllm.worker.scatter import Scatter
from strata_vllm.worker.transfer import Transfer
from strata_vllm.worker.worker import Worker
from tests.simulation.engine import Setup
from tests.simulation.late_device import LateDevice
from tests.simulation.world import SCHEDULES_PER_SEED, open_world, random_setup, run_seed

SCHEDULES = os.environ.get("STRATA_SCHEDULES", "750")
SEEDS = range(*(int(bound) // SCHEDULES_PER_SEED for bound in SCHEDULES.split(":")))
# Most hits come from disk, within the step, into a pool that is always short of blocks.
HARSH = Setup(gpu_blocks=24, slots=16, disk_bytes=600_000, layerwise="always", max_requests=2)


@pytest.mark.parametrize("replicas", [(1,), (2, 2, 3)], ids=["one_engine", "several_engines"])
def test_no_schedule_gives_a_wrong_page_a_hang_or_a_leak(llama, replicas):
    seen = Counter()
    for seed in SEEDS:
        seen += run_seed(llama, seed, random_setup(random.Random(seed), replicas))
    print(
        {f"{name} {label}".strip(): round(count) for (name, label), count in sorted(seen.items())}
    )
    for met in [
        ("hit_tokens", "dram"),
        ("hit_tokens", "disk"),
        ("split_tokens", ""),
        ("coalesced_requests", ""),
        ("preempted", ""),
        ("aborted", "WAITING_FOR_REMOTE_KVS"),
        ("aborted", "RUNNING"),
        ("evicted_blocks", "disk"),
        ("errors", "bad_checksum"),
        ("errors", "hung_disk"),
        ("errors", "write_error"),
        ("errors", "read_error"),
        ("kept_every_file", "after a fault"),
    ]:
        assert seen[met], f"no schedule met {met}"


def saves_do_not_wait_for_the_step(patch):
    start = Worker._start
    patch.setattr(Worker, "_start", lambda self, jobs, computed: start(self, jobs, None))


def layers_do_not_wait_for_their_copy(patch):
    patch.setattr(LateDevice, "wait", lambda self, event: None)


def checksums_are_not_compared(patch):
    verify = Scatter._verify
    patch.setattr(Scatter, "_verify", lambda self, piece, _: verify(self, piece, piece.checksums))


def saves_do_not_pin_their_blocks(patch):
    patch.setattr(VllmPool, "pin", lambda self, blocks: None)
    patch.setattr(VllmPool, "unpin", lambda self, blocks: None)


def saves_outlive_a_failed_load(patch):
    patch.setattr(SaveQueue, "drop_deferred", lambda self, cause: None)


def a_cancelled_read_still_scatters(patch):
    patch.setattr(Transfer, "begin_copy", lambda self: True)
    patch.setattr(Transfer, "end_copy", lambda self: None)


def a_failed_save_keeps_its_slots(patch):
    end_fill = CacheManager._end_fill

    def keep_slots(self, fill, ok):
        end_fill(self, fill._replace(slots=fill.slots * ok), ok)

    patch.setattr(CacheManager, "_end_fill", keep_slots)


def a_load_keeps_its_pins(patch):
    complete = Loads.complete

    def keep_pins(self, load, ok):
        self._cache.pin(load.offer.match.spans[0].extent)
        return complete(self, load, ok)

    patch.setattr(Loads, "complete", keep_pins)


def a_failed_write_keeps_its_bytes(patch):
    end_write = CacheManager._end_write

    def keep_bytes(self, write, ok):
        end_write(self, write, ok)
        self.usage.used[DISK] += (not ok) * write.extent.disk_bytes

    patch.setattr(CacheManager, "_end_write", keep_bytes)


@pytest.mark.parametrize(
    "plant",
    [
        saves_do_not_wait_for_the_step,
        layers_do_not_wait_for_their_copy,
        checksums_are_not_compared,
        saves_do_not_pin_their_blocks,
        saves_outlive_a_failed_load,
        a_cancelled_read_still_scatters,
        a_failed_save_keeps_its_slots,
        a_load_keeps_its_pins,
        a_failed_write_keeps_its_bytes,
    ],
)
def test_a_planted_bug_is_caught(plant, llama, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"wrong KV|wrong answer|leak"):
        for seed in range(1000):
            run_seed(llama, seed, HARSH if seed % 2 else None)


def test_any_order_of_events_conserves_slots_pins_and_bytes(llama):
    class Server(RuleBasedStateMachine):
        @initialize(seed=st.integers(0, 10_000))
        def start(self, seed):
            self.cleanup, self.requests = contextlib.ExitStack(), []
            self.world = self.cleanup.enter_context(open_world(llama, seed=seed))
            self.engine = self.world.engine

        @rule(replica=st.integers(0, 2))
        def turn_to(self, replica):
            self.engine = self.world.engines[replica % len(self.world.engines)]

        @rule(document=st.integers(0, 2), length=st.integers(1, 200), answer=st.integers(1, 20))
        def ask(self, document, length, answer):
            self.requests.append((self.engine, self.engine.ask(prompt(length, document), answer)))

        @rule(steps=st.integers(1, 12))
        def step(self, steps):
            for _ in range(steps):
                self.engine.step()

        @rule(which=st.integers(1, 4))
        def hang_up(self, which):
            for engine, request in self.requests[-which:][:1]:
                engine.abort(request)

        @rule()
        def empty_the_gpu(self):
            self.engine.scheduler.reset_prefix_cache()

        @rule()
        def damage_files(self):
            self.world.disk.damage()

        def teardown(self):
            with self.cleanup:
                self.world.run()
                for engine in self.world.engines:
                    engine.check_idle()
                for engine, request in self.requests:
                    assert request in engine.aborted or engine.answered(request)

    run_state_machine_as_test(Server, settings=settings(max_examples=60, stateful_step_count=25))
