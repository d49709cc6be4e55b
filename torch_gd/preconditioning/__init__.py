"""Standardization, whitening and rank detection: from raw features to a well-conditioned problem, and back to θ."""
