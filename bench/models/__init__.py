"""Which of transformers' model types work with varattn: `python -m bench.models`."""
