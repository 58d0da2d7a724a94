"""Networks that read an inner feature of a classifier."""
