"""Modules that mix tokens in their own way get the documents as rows. Start with `calls`.

A mixer is a recurrence, a short convolution, or attention that cannot run on our kernels.
"""
