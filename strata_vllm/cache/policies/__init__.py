"""Placement policies. They choose tiers and victims, and change no extent."""
