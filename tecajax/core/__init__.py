"""The adaptation loop: states, TECA's pipeline, optax transforms and export."""
