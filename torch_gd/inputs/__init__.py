"""Conversion of arrays, data frames, data loaders and synthetic data to a `Dataset`."""
