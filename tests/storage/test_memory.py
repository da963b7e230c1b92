from types import SimpleNamespace

import psutil
import pytest

from strata_vllm.config import GIB, ConfigError, Settings
from strata_vllm.storage import memory

MACHINE = 1024 * GIB, 900 * GIB


def v2(folder, limit, used, cache=0):
    stat = f"anon 1\nactive_file {cache * GIB // 2}\ninactive_file {cache * GIB // 2}\n"
    files = {"max": limit * GIB if limit else "max", "current": used * GIB, "stat": stat}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def v1(folder, limit, used, cache=0):
    # A parent's own counters leave out its children's pages, and its usage does not.
    stat = f"inactive_file 0\ntotal_active_file 0\ntotal_inactive_file {cache * GIB}\n"
    limit = limit * GIB if limit else 9223372036854771712
    files = {"limit_in_bytes": limit, "usage_in_bytes": used * GIB, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, (1024, 900)),
        ("0::/", v2(".", None, 3), (1024, 900)),
        ("0::/", v2(".", 16, 10, cache=6), (16, 12)),
        ("0::/", v2(".", 2048, 1), (1024, 900)),
        ("0::/pod/box", v2("pod", 8, 5) | v2("pod/box", None, 1), (8, 3)),
        ("0::/pod/box", v2("pod", 32, 30) | v2("pod/box", 8, 1), (8, 2)),
        ("0::/", {"memory.max": 4 * GIB, "memory.current": GIB}, (4, 3)),
        ("5:cpu,cpuacct:/a\n4:memory:/a\n0::/a", v1("a", 16, 4), (16, 12)),
        ("4:memory:/a", v1("a", None, 4), (1024, 900)),
        ("4:memory:/docker/0f3c", v1(".", 16, 4), (16, 12)),
        ("4:memory:/job/step", v1("job", 16, 15, cache=10) | v1("job/step", None, 15), (16, 11)),
    ],
)
def test_the_tightest_cgroup_limit_holds(tmp_path, monkeypatch, membership, files, expected):
    machine = SimpleNamespace(total=MACHINE[0], available=MACHINE[1])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".strip() + "\n")
    assert memory.container_memory(tmp_path / "membership") == tuple(n * GIB for n in expected)


@pytest.fixture
def pool_gib(monkeypatch):
    """For ranks that take 2 GiB each."""
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=2 * GIB))

    def size(total, available, pools=1, local_pools=None, ranks=1, **settings):
        monkeypatch.setattr(memory, "container_memory", lambda: (total * GIB, available * GIB))
        return memory.dram_per_pool(Settings(**settings), pools, local_pools or pools, ranks) / GIB

    return size


def test_the_default_is_a_quarter_within_what_is_free_and_64_gib_a_gpu(pool_gib):
    assert pool_gib(64, 60) == 16
    assert pool_gib(64, 60, pools=4) == 4
    assert pool_gib(64, 60, pools=8, local_pools=4) == 4
    assert pool_gib(2048, 2000) == 64
    assert pool_gib(2048, 2000, ranks=4) == 256
    assert pool_gib(64, 4) == 3
    assert pool_gib(1, 0) == 0


def test_a_size_is_for_the_whole_server_and_must_fit(pool_gib):
    assert pool_gib(64, 60, pools=4, dram_size=56 * GIB) == 14
    assert pool_gib(1, 0, dram_size=0) == 0
    with pytest.raises(ConfigError, match=r"dram_size of 57 GiB .* 64 GiB .* leaves 56 GiB"):
        pool_gib(64, 60, pools=4, dram_size=57 * GIB)
    assert pool_gib(64, 10, dram_size=10 * GIB) == 10
    with pytest.raises(ConfigError, match="does not fit"):
        pool_gib(64, 10, dram_size=10 * GIB, disk_path=("/cache",))


@pytest.mark.parametrize("dram_size", [None, 0])
def test_the_staging_windows_must_fit_too(pool_gib, dram_size):
    settings = {"disk_path": ("/cache",), "staging_size": 20 * GIB, "dram_size": dram_size}
    pool_gib(64, 60, pools=2, **settings)
    with pytest.raises(ConfigError, match=r"staging_size of 20 GiB for each rank does not fit"):
        pool_gib(64, 60, pools=4, **settings)
