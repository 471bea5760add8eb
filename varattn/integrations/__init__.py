"""Hooks into fine-tuning frameworks, and the modules of the stand-in for `flash_attn`."""
