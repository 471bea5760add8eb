"""Of flash-attn's utilities, only `distributed.all_gather`."""
