"""Follows requests, and decides what is loaded and saved. It imports neither vLLM nor torch."""
