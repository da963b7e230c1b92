import pytest

from strata_vllm.storage.folder import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "cache")
