"""The stages of scripts/gpu-check. They run from its bundle, on Python's standard library."""
