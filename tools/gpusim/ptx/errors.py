"""The emulator's exception, and the byte that fills uninitialised registers and memory."""

# A value made of these bytes is NaN in every float type, and far out of bounds as an address.
POISON = 0xFF


class EmulationError(Exception):
    pass
