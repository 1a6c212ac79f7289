"""Benchmarks. Run one with `make benchmark NAME=<module>`."""
