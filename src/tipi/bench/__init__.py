"""Benchmarks: a suite is planned into cells, which are run, recorded and reported."""
