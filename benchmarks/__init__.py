"""autorep versus manual parameterizations, on real data. Run ``python -m benchmarks --help``."""
