"""`attn_implementation="varattn"` for transformers. Importing `register` sets it up."""
