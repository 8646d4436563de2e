"""The training loop, its configuration and its optimizers."""
