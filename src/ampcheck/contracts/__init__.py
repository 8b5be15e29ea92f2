"""Runs and judges the contracts: the small tests of tests/auto_parallel/contracts."""
