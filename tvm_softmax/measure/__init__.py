"""Checking and cold timing, for the benchmark and the tuners alike. It imports no TVM."""
