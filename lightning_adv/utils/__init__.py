"""Infrastructure that knows nothing of attacks or frameworks."""
