"""Fast, verified evaluation of a model on batches."""
