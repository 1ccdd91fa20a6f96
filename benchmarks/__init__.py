"""Benchmarks of speed, memory and accuracy. Run `python -m benchmarks --help` for the options."""
