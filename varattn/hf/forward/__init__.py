"""A forward pass: its wrapper, its batch, what is made right, and what raises."""
