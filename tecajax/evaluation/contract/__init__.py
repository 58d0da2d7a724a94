"""The checks of a method against the contract that all methods share."""
