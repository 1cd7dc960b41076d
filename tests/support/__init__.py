"""What the quick tests, the lab and the benchmarks share."""
