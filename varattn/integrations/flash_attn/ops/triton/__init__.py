"""Named for flash-attn's package. What is here is plain PyTorch."""
