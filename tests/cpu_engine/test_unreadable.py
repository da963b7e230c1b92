import torch

from strata_vllm.cpu_engine.unreadable import Unreadable


def can_read(tensor, path):
    """The kernel reads it, so that a protected page gives an error and not a crash."""
    try:
        with path.open("wb", buffering=0) as file:
            file.write(tensor[4096:8192].numpy())
    except OSError:
        return False
    return True


def test_sleeping_tensors_cannot_be_read_and_wake_unchanged(tmp_path):
    tensor = torch.arange(1 << 16)
    asleep = Unreadable([tensor[:1], torch.ones(3)])
    was_readable = can_read(tensor, tmp_path / "copy")
    asleep.restore()
    assert not was_readable
    assert can_read(tensor, tmp_path / "copy")
    assert torch.equal(tensor, torch.arange(1 << 16))
