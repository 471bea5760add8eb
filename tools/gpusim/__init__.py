"""A stand-in GPU: runs the shipped launch paths on CPU tensors."""
