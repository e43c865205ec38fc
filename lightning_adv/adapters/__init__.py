"""Adapters from a user's model and batches to a differentiable function of the input."""
