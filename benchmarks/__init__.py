"""Benchmarks beside their peers. `scst bench` runs them."""
