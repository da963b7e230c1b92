"""Replays request traces through the production scheduler, on a virtual clock."""
