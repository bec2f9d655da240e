"""A GPU kernel autotuner and instance profiler."""

__version__ = "0.1.0"
