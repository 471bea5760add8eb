"""Which of transformers' model types work with varattn: `python -m tools.model_matrix`."""
