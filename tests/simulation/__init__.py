"""The whole connector under vLLM's real scheduler, with every race and fault drawn from a seed."""
