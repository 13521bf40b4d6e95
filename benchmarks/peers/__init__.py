"""Other implementations of the same work: scripts for an environment of their own, which lacks scst-jax."""
