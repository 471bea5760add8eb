"""`attn_implementation="varattn"` for transformers. Importing `register` sets it up.

Loading transformers' model classes is what imports `register`, which imports most of these modules.
So none of them may load those classes while it is itself being imported.
"""

NAME = "varattn"
