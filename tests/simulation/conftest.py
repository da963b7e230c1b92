import contextlib

import pytest
from vllm.v1.request import RequestStatus

from harness.models import prompt
from tests.simulation.engine import Setup
from tests.simulation.world import open_world

DOCUMENT, STORED = prompt(321), 320
PARKED = RequestStatus.WAITING_FOR_REMOTE_KVS


@pytest.fixture
def start(llama):
    """Starts a world with room to spare in every tier. A test has one at a time."""
    with contextlib.ExitStack() as stack:

        def start(seed=0, **setup):
            stack.close()
            setup = {"gpu_blocks": 256, "slots": 256, "disk_bytes": 50_000_000} | setup
            return stack.enter_context(open_world(llama, Setup(**setup), seed))

        yield start


@pytest.fixture
def on_disk(start):
    """A server that has just started, with the document on its disk."""

    def on_disk(**setup):
        world = start(**setup)
        world.serve(DOCUMENT)
        world.restart()
        world.run()
        return world

    return on_disk
