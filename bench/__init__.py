"""The project's own benchmarks. Run each with `python -m bench.NAME` from the checkout."""
