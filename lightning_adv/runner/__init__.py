"""Runs an attack on a batch with a validated backend."""
