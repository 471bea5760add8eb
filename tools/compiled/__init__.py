"""What the GPU kernels compile to on each card, and the work that their tiles do."""
