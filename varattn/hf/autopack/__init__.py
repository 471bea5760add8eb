"""`autopack`: a model that takes padded batches and runs them packed. Start with `stage`."""
