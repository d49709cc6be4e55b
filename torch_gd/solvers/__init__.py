"""The optimization algorithms, one per module, and the training loop that runs them."""
