"""Reads PyTorch checkpoints and their publishers' config files."""
