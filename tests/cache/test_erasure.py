"""Removal without eviction: erasures, resets, and emptying DRAM."""

import pytest

from tests.cache.driver import Cache, fresh


def empty_dram(cache):
    cache.manager.drop_from_dram(cache.manager.extents.values())


def test_an_erasure_takes_what_was_last_used_before_its_time():
    cache = Cache(8)
    reused, old, new = (cache.serve(fresh(1)) for _ in range(3))
    before = cache.now
    cache.serve(reused)
    cache.manager.erase(before)
    assert (cache.tiers(reused, old, new), cache.used()) == ("M . M", (2, 0))


def test_an_erasure_leaves_a_file_that_the_workers_have_kept():
    cache = Cache(8, 8)
    prompt = cache.serve(fresh(2))
    cache.manager.erase(cache.now + 1)
    assert (cache.tiers(prompt), cache.used(), cache.deletes()) == ("DD", (0, 2), {})


def test_an_erased_extent_keeps_its_slots_until_its_load_ends():
    cache = Cache(1)
    prompt = cache.serve(fresh(1))
    cache.manager.pin(extent := cache.extent(prompt))
    cache.manager.erase(cache.now + 1)
    assert (cache.tiers(prompt), cache.manager.holds(extent)) == (".", False)
    assert cache.reserve(cache.admit(fresh(1))) is None
    cache.manager.unpin(extent)
    assert (cache.tiers(prompt), cache.used()) == (".", (0, 0))


@pytest.mark.parametrize("ok", [True, False])
@pytest.mark.parametrize("sizes", [(8, 0), (0, 8)])
def test_a_save_that_ends_after_an_erasure_stores_nothing(sizes, ok):
    cache, prompt = Cache(*sizes), fresh(2)
    reservation = cache.reserve(cache.admit(prompt))
    cache.manager.erase(cache.now + 1)
    assert cache.tiers(prompt) == ".."
    cache.finish(reservation, ok)
    assert (cache.tiers(prompt), cache.used(), cache.manager.extents) == ("..", (0, 0), {})


def test_the_end_of_an_erased_save_leaves_a_new_copy_alone():
    cache, prompt = Cache(8), fresh(1)
    erased = cache.reserve(cache.admit(prompt))
    cache.manager.erase(cache.now + 1)
    cache.serve(prompt)
    cache.finish(erased)
    assert (cache.tiers(prompt), cache.used()) == ("M", (1, 0))


def test_an_erased_prefetch_frees_its_slots_though_its_request_still_waits():
    cache, prompt = Cache(8, 8), fresh(2)
    name = cache.find_file(prompt)
    prefetch = cache.manager.reserve_dram(cache.extent(prompt), 2, None)
    cache.manager.pin(prefetch.extent)
    cache.lose_file(name)
    cache.manager.erase(cache.now + 1)
    cache.finish(prefetch)
    assert cache.used() == (0, 0)


def test_an_erased_extent_is_not_written_though_a_load_keeps_it_in_dram():
    cache = Cache(8, 8)
    prompt = cache.serve(fresh(1), writes=False)
    request = cache.arrive(prompt)
    cache.manager.pin(cache.extent(prompt))
    cache.manager.erase(cache.now + 1)
    cache.manager.on_admitted(request)
    assert cache.write_all() == []


def test_a_reset_forgets_both_tiers_and_deletes_nothing_itself():
    cache = Cache(2, 8)
    prompt = cache.serve(fresh(4))
    cache.manager.clear()
    assert (cache.tiers(prompt), cache.used(), cache.deletes()) == ("....", (0, 0), {})


def test_emptying_dram_leaves_the_files():
    cache, offline = Cache(8, 8), fresh(1)
    written, unwritten = cache.serve(fresh(2)), cache.serve(fresh(2), writes=False)
    cache.find_file(offline, drive=1)
    cache.finish(cache.manager.reserve_dram(cache.extent(offline), 1, None))
    cache.set_online(False, drive=1)
    assert cache.tiers(written, unwritten, offline) == "BB MM M"
    empty_dram(cache)
    assert (cache.tiers(written, unwritten, offline), cache.used()) == ("DD .. .", (0, 3))


def test_emptying_dram_spares_what_is_being_written_or_loaded_from_a_copy():
    cache = Cache(8, 8)
    copied, writing = cache.serve(fresh(1)), cache.serve(fresh(1), writes=False)
    loading = cache.serve(fresh(1), writes=False, borrowed=True)
    (write,) = cache.manager.reserve_writes()
    for prompt in (copied, loading):
        cache.manager.pin(cache.extent(prompt))
    empty_dram(cache)
    cache.finish(write)
    assert cache.tiers(copied, writing, loading) == "B B ."
