"""What users call. The package itself exports it."""
