"""Adaptation on unlabelled images: `predict`, `enhance` and their diagnostics."""
