"""`attn_implementation="varattn"` for transformers. Only `hook` imports without it."""
