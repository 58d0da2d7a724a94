"""Layers tuned for XLA's CPU back end, and the workarounds that depend on library internals.

Each workaround's module docstring names the internal and the test that checks it.
"""
