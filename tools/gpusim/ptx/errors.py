"""How the emulator stops, and what it leaves where nothing was written."""

POISON = 0xFF  # in every byte: NaN in each float type, and far out of bounds as an address


class EmulationError(Exception):
    pass
