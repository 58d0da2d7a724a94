"""`Model`, its normalisation and preprocessing, and the adapters for users' modules."""
