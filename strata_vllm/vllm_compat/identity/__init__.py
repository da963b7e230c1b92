"""What makes stored KV reusable. `namespace.py` is the way in."""
