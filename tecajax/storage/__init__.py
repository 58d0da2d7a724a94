"""Model files, checkpoints, the hub, format versions and migrations."""
