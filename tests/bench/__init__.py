"""Benchmarks, outside the test run: `python -m tests.bench -h`."""
