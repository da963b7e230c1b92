"""Decides which servers may share stored KV. Start at `namespace.py`."""
