"""The baseline: each method in plain PyTorch, in the style of research code."""
