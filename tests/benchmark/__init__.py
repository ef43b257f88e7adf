"""Benchmarks and their baselines. Run `python -m tests.benchmark CASE` on an idle machine."""
