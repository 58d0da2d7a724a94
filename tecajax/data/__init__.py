"""Image sources, corruptions, augmentations and batching. All of it runs on the host."""
