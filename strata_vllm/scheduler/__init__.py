"""The half that decides. It takes plain values and a clock: no torch, no vLLM, no I/O."""
