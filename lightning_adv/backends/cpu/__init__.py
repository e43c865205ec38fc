"""CPU kernels for the input gradient."""
