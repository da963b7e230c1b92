"""Translates between vLLM's objects and the plain values of the two halves."""
