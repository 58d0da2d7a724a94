"""Times tecajax against other implementations. Needs the `speed` extra, and no download."""
