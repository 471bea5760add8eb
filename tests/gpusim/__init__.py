"""A stand-in GPU: runs the shipped Triton launch path on CPU tensors."""
