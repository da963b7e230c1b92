import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_vllm.config import (
    GIB,
    MIB,
    ConfigError,
    Settings,
    format_size,
    parse_settings,
    parse_size,
)


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (64 * GIB, ["64GiB", "64 gib", " 64Gi\n", "64G", "64g", "64\u00a0GiB", "65536MiB"]),
        (64 * 10**9, ["64GB", "64 gb", "64e9", 64e9, "64_000_000_000", "64 Gbytes", "0.064TB"]),
        (3 << 39, ["1.5t", "1.5 TiB", "1536G"]),
        (GIB // 2, [".5GiB", "0.5g", "512M", "536870912 B", "536870912 bytes", 536870912]),
        (0, [0, 0.0, "0", "0GB"]),
        (10**17 + 1, [10**17 + 1]),
    ],
)
def test_sizes_as_people_type_them(size, spellings):
    assert [parse_size(text) for text in spellings] == [size] * len(spellings)


@pytest.mark.parametrize(
    "value",
    ["", "GB", "-1", -1, "1,5GB", "1,024", "1 024", "50%", "64GG", "1.5", "nan", "inf", True, [1]],
    ids=repr,
)
def test_what_is_no_size_or_could_be_two_is_refused_by_name(value):
    with pytest.raises(ConfigError) as caught:
        parse_settings({"dram_size": value})
    assert f"dram_size: {value!r}" in str(caught.value)


@given(st.integers(0, 1 << 60))
def test_a_printed_size_can_be_typed_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=1e-3)


def test_nothing_and_null_mean_the_defaults():
    assert parse_settings(None) == parse_settings({}) == Settings()
    assert parse_settings(dict.fromkeys(Settings.__struct_fields__)) == Settings()


def test_settings_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    typed = {
        "DRAM-Size": "0",
        " disk_path": ["~/a/", "a", " b "],
        "disk_size": "1 TB",
        "chunk_size": "4m",
        "staging_size": 64 * MIB,
        "placement": "Flat",
        "io": " POSIX",
        "layerwise": "never",
        "coalesce": "False",
        "Split-Loads": "off",
        "namespace": 2,
    }
    folders = str(tmp_path / "a"), str(tmp_path / "b")
    expected = 0, folders, 10**12, 4 * MIB, 64 * MIB, "flat", "posix", "never", False, False, "2"
    assert parse_settings(typed) == Settings(*expected)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"dram_sise": 1}, "no setting 'dram_sise'. Did you mean 'dram_size'"),
        ({"dram_size": "1G", "dram-size": "2G"}, "given twice"),
        ({"dram_size": 64}, "add a unit"),
        ({"chunk_size": 0}, "least of 1MiB"),
        ({"disk_size": "1T"}, "add disk_path"),
        ({"io": "gds"}, "add disk_path"),
        ({"io": "uring"}, "not one of auto, gds, posix"),
        ({"coalesce": "maybe"}, "coalesce: 'maybe'"),
        ({"namespace": ["a"]}, "not a name"),
        ({"disk_path": ""}, "not a folder"),
        ({"disk_path": ["/a", 5]}, "not a folder"),
        ({"disk_path": "s3://bucket"}, "is a URL"),
        ({"disk_path": "~no-such-user/cache"}, "disk_path"),
        ({"disk_path": ["/a", "/b"], "staging_size": "16MiB"}, "raise it to 32 MiB"),
        ({"disk_path": "/a", "staging_size": "1TiB"}, "staging_size is 1 TiB, over the most"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_with_its_fix(typed, message):
    with pytest.raises(ConfigError, match=message):
        parse_settings(typed)
