"""Column types: how they are inferred, and how numbers, dates and categories are parsed."""
