"""Requests that are queued when the weights may have changed."""

from harness.models import prompt
from tests.simulation import internals
from tests.simulation.engine import Setup
from tests.simulation.world import open_world

DOCUMENT = prompt(161)


def test_a_queued_request_takes_no_hit_of_the_old_weights(llama):
    with open_world(llama, Setup()) as world:
        world.serve(DOCUMENT)
        engine = world.engine
        engine.weights += 1
        request = world.ask(DOCUMENT)
        internals.request_weight_check(engine)

        engine.run()

        assert world.answered(request)


def test_a_check_in_every_step_starves_no_request(llama):
    with open_world(llama, Setup()) as world:
        request = world.ask(DOCUMENT)

        for _ in range(20):
            internals.request_weight_check(world.engine)
            world.engine.step()

        assert world.answered(request)
        world.engine.run()
