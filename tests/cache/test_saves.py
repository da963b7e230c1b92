"""Reservations: from computed blocks to DRAM, from DRAM to a file, and back to DRAM."""

import pytest

from strata_vllm.cache.extent import DISK
from tests.cache.driver import FILE_BLOCK, SLOT, Cache, fresh


def test_a_save_goes_to_dram_and_then_to_the_disk():
    cache, prompt = Cache(8, 8), fresh(3)
    fill = cache.reserve(cache.admit(prompt))
    assert (cache.tiers(prompt), cache.used()) == ("~~~", (3, 0))
    assert not list(cache.manager.reserve_writes())

    cache.finish(fill)
    (write,) = cache.manager.reserve_writes()
    assert (cache.tiers(prompt), cache.used(), write.from_gpu) == ("MMM", (3, 3), False)
    assert (cache.usage.writing_from_dram, cache.usage.writing_from_gpu) == (3 * SLOT, 0)

    cache.finish(write)
    assert (cache.tiers(prompt), cache.used()) == ("BBB", (3, 3))
    assert (cache.usage.writing_from_dram, cache.usage.last_write_failed) == (0, False)


def test_what_dram_cannot_hold_is_written_from_the_gpu():
    cache, prompt = Cache(2, 8), fresh(3)
    write = cache.reserve(cache.admit(prompt))
    assert (cache.tiers(prompt), cache.used(), write.from_gpu) == ("~~~", (0, 3), True)
    assert (cache.usage.writing_from_dram, cache.usage.writing_from_gpu) == (0, 3 * SLOT)

    cache.finish(write)
    assert (cache.tiers(prompt), cache.usage.writing_from_gpu) == ("DDD", 0)


def test_what_fits_nowhere_is_refused_and_evicts_nothing():
    cache = Cache(2, 2)
    old = cache.serve(fresh(2))
    assert cache.reserve(cache.admit(fresh(3))) is None
    assert (cache.tiers(old), len(cache.manager.extents)) == ("BB", 2)


def test_a_file_s_header_counts_towards_the_disk_s_size():
    cache = Cache(0, 8, extent=2, header_bytes=5)
    cache.serve(fresh(3))
    assert cache.usage.used[DISK] == 3 * FILE_BLOCK + 2 * 5


@pytest.mark.parametrize("sizes", [(4, 0), (0, 4)])
def test_a_failed_save_leaves_nothing(sizes):
    cache, prompt = Cache(*sizes), fresh(4)
    cache.finish(cache.reserve(cache.admit(prompt)), ok=False)
    assert (cache.tiers(prompt), cache.used(), cache.manager.extents) == ("....", (0, 0), {})


def test_a_failed_write_is_tried_again_at_the_first_hit_after_it():
    cache = Cache(4, 4)
    prompt = cache.serve(fresh(1), writes=False)
    (write,) = cache.manager.reserve_writes()
    cache.admit(prompt)
    cache.finish(write, ok=False)
    assert (cache.tiers(prompt), cache.used()) == ("M", (1, 0))
    assert cache.usage.last_write_failed
    assert cache.write_all() == []

    cache.serve(prompt)
    assert (cache.tiers(prompt), cache.usage.last_write_failed) == ("B", False)


def test_an_extent_is_written_once_however_often_it_is_hit():
    cache = Cache(8, 8)
    prompt = cache.serve(fresh(1), writes=False)
    (write,) = cache.manager.reserve_writes()
    cache.admit(prompt)
    assert cache.write_all() == []
    cache.finish(write)
    cache.admit(prompt)
    assert cache.write_all() == []


def test_a_replica_s_file_spares_a_write_that_was_due():
    cache = Cache(8, 8)
    prompt = cache.serve(fresh(1), writes=False)
    cache.find_file(prompt)
    assert (cache.write_all(), cache.tiers(prompt)) == ([], "B")


def test_writes_stop_once_they_pin_over_half_of_dram():
    cache = Cache(8, 100)
    prompt = cache.serve(fresh(8), writes=False)
    writes = list(cache.manager.reserve_writes())
    assert [write.extent.start for write in writes] == [0, 1, 2, 3, 4]
    for write in writes:
        cache.finish(write)
    assert cache.write_all() == prompt[5:]


def test_a_disk_hit_is_copied_to_dram_in_parts():
    cache, prompt = Cache(4, 8), fresh(4)
    cache.find_file(prompt)
    first = cache.manager.reserve_dram(cache.extent(prompt), 3, None)
    assert (cache.tiers(prompt), cache.used()) == ("DDDD", (3, 4))
    cache.finish(first)
    assert cache.tiers(prompt) == "BBBD"

    cache.finish(cache.manager.reserve_dram(cache.extent(prompt), 1, None), ok=False)
    assert (cache.tiers(prompt), cache.used()) == ("BBBD", (3, 4))
    cache.finish(last := cache.manager.reserve_dram(cache.extent(prompt), 1, None))
    assert (cache.tiers(prompt), cache.extent(prompt).slots) == ("BBBB", first.slots + last.slots)


def test_an_extent_that_lost_its_file_is_written_only_once_dram_has_all_of_it():
    cache, prompt = Cache(8, 8), fresh(4)
    name = cache.find_file(prompt)
    cache.finish(cache.manager.reserve_dram(cache.extent(prompt), 1, None))
    rest = cache.manager.reserve_dram(cache.extent(prompt), 3, None)
    cache.lose_file(name)
    cache.admit(prompt)
    assert (cache.write_all(), cache.tiers(prompt)) == ([], "M~~~")
    cache.finish(rest)
    assert (cache.write_all(), cache.tiers(prompt)) == (prompt, "BBBB")


def test_another_connector_s_kv_never_reaches_the_disk():
    cache = Cache(2, 8)
    borrowed = cache.serve(fresh(3), borrowed=True)
    cache.admit(borrowed)
    assert (cache.write_all(), cache.tiers(borrowed)) == ([], "MM.")

    cache.serve(fresh(2))
    assert cache.counted("dropped_blocks") == {}
