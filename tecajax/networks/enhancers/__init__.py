"""The built-in image enhancers."""
