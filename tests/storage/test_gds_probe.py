"""What the probe says with no GPU. `tests/cuda/test_gds.py` has the rest."""

import importlib.util

from strata_vllm.storage import gds


def test_the_probe_says_what_is_missing(tmp_path, monkeypatch):
    assert gds.probe(str(tmp_path), None) == "there is no GPU"
    assert "No such file" in gds.probe(str(tmp_path / "absent"), 0)
    # Without a driver, or with one that has no such GPU.
    assert "cuda" in gds.probe(str(tmp_path), 999).lower()
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "strata-vllm[gds]" in gds.probe(str(tmp_path), 0)
