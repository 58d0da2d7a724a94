"""Evaluates methods on labelled streams, and stores the results."""
