"""Modules that mix tokens in their own way get the documents as rows. Start with `calls`.

A mixer is a recurrence, a short convolution, or attention that cannot run on our kernels.

A mixer whose own kernels take boundaries, as those of flash-linear-attention and causal-conv1d do,
gets one row and its boundaries instead, once a tiny row has shown that it honours them. That has
been tried only with a stand-in for those kernels.
"""
