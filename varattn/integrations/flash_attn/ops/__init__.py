"""Of flash-attn's ops, only `triton.rotary.apply_rotary`."""
