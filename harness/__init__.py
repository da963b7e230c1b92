"""Real vLLM servers and tiny seeded models for the tests, the benchmarks and the demo."""

from harness.completion import Completion, agree
from harness.server import Server, ServerError, has_gpu, on_real_gpu, on_stand_in

__all__ = ["Completion", "Server", "ServerError", "agree", "has_gpu", "on_real_gpu", "on_stand_in"]
