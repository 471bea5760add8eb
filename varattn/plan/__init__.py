"""All that depends on the batch and not on the layer."""
