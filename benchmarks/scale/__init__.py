"""The real vLLM and the real connectors on a paced GPU, link and drive: docs/scale-model.md."""
