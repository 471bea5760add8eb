"""`attn_implementation="varattn"` for transformers.

A model on varattn gives what the same examples give in a padded batch under eager attention, or it
raises. `register` has all that we patch, and `forward/wrapper.py` is the place to start reading.
"""

NAME = "varattn"

# The attributes that we give a transformers model. Pickles hold them, so their names stay.
MARK = "_varattn"  # sets varattn up again when the model is unpickled
AUTOPACK = "_varattn_autopack"  # autopack's settings and counts
EARLIER_ATTENTION = "_varattn_earlier_attention"  # for autopack to restore
RANKS = "_varattn_ranks"  # the group of `context_parallel`
LEAK = "_varattn_leak"  # why it failed the test on its first packed batch; "" if it passed
TRUSTED = "_varattn_trusted"  # the user's own layers that passed `check_packing`
MIXES = "_varattn_mixes"  # on a backbone, a layer or a mixer: some pass has given it rows
