"""`context_parallel`: a model of which each rank runs one slice of a packed row."""
