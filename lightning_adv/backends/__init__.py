"""Ways to execute a model's forward and backward passes during an attack."""
