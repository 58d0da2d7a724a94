"""Runs PyTorch classifiers in JAX, by interpreting the graph that `torch.export` gives."""
