"""Benchmarks. Each is one command: see docs/benchmarks.md."""
