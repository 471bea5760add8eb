"""The Triton kernels, and the device helpers that they share."""
