"""Per-example maximization of an objective over a region. It knows nothing of models."""
