"""The CPU kernel as a program of its own, so that an emulator can run it without Python."""
