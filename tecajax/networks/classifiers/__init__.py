"""The built-in classifier families."""
