"""Benchmarks of Sennit beside other engines. Run them from the repository root with `python -m`."""
