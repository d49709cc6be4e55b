"""Readers that convert each file format and data frame library to chunks of a `Table`."""
