"""`make gpu-check`: the steps that only a real GPU can take, and their report."""
