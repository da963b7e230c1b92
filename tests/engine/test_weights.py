"""A running server's weights change, it sleeps, or its caches are reset."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import agree, models
from harness.strata import count, settle, wait_until
from tests.engine.rows import (
    PROMPT,
    STORED,
    Case,
    Row,
    assert_restores,
    assert_same_without_connector,
    compute,
    empty_gpu_unnoticed,
    recompute,
    store,
)

OTHER_PROMPT = models.prompt(STORED + 3, seed=1)


def reload_weights(server, folder):
    settle(server)
    call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    server.post("/collective_rpc", call)


def ask_while_asleep(server, row, old, new_weights, new):
    """Requests wait, whichever part wakes first. Touching what sleeps would kill the engine."""

    def queue(case):
        answer = clients.submit(server.complete, case.prompt)
        time.sleep(0.5)  # the queue has no gauge while the engine sleeps
        server.hang_up(PROMPT, after=lambda: time.sleep(0.2))  # vLLM steps after an abort
        time.sleep(0.2)
        assert not answer.done()
        return answer

    with ThreadPoolExecutor(2) as clients:
        for first, weights, case in (("weights", new_weights, new), ("kv_cache", row.model, old)):
            if first == "kv_cache":
                reload_weights(server, weights)  # no step has seen these weights yet
            server.post("/sleep", level=1)
            waiting = [queue(case)]
            server.post("/wake_up", tags=first)
            if first == "weights":
                reload_weights(server, weights)
            waiting.append(queue(case))
            server.post("/wake_up")
            for answer in waiting:
                assert agree(answer.result(), case.answer)
                assert answer.result().cached_tokens == case.stored


def follow_new_weights(row, new_weights):
    """Returns what the new weights answer."""
    with row.serve() as server:
        old = store(server)

        # No reset follows, so the scheduler offers the old KV, and the workers must refuse it.
        empty_gpu_unnoticed(server)
        reload_weights(server, new_weights)
        new = Case(PROMPT, server.complete(PROMPT), STORED)
        assert agree(new.answer, recompute(server, PROMPT))
        assert not agree(new.answer, old.answer)
        other = store(server, OTHER_PROMPT)
        assert_restores(server, "dram", new, other)

        reload_weights(server, row.model)
        assert_restores(server, "dram", old)

    with row.serve("--enable-sleep-mode") as server:
        assert not agree(compute(server, OTHER_PROMPT), other.answer)
        assert_restores(server, "disk", old)

        # As a trainer does it.
        server.post("/sleep", level=1)
        server.post("/wake_up", tags="weights")
        reload_weights(server, new_weights)
        server.post("/wake_up", tags="kv_cache")
        assert_restores(server, "disk", other)

        reload_weights(server, row.model)
        server.post("/sleep", level=1)
        server.post("/wake_up")
        assert_restores(server, "disk", old)

        ask_while_asleep(server, row, old, new_weights, other)

        settle(server)
        assert row.files()
        server.reset_gpu_cache(external=True)
        wait_until(lambda: not any(row.disk.glob("*/*.strata")))
        assert count(server, "errors") == 0
        assert agree(compute(server, PROMPT), old.answer)
    return new


def test_kv_follows_the_weights_through_reloads_sleep_and_resets(tmp_path, llama):
    follow_new_weights(Row(llama, tmp_path / "disk"), models.llama(tmp_path / "new", seed=1))


@pytest.mark.slow
def test_kv_follows_the_weights_of_a_hybrid_on_two_ranks(tmp_path):
    old, new = models.gemma3(tmp_path / "old"), models.gemma3(tmp_path / "new", seed=1)

    case = follow_new_weights(Row(old, tmp_path / "disk", ("-tp", 2)), new)

    assert_same_without_connector(Row(new, tmp_path / "disk"), case)
