"""Model formulas: the terms that a formula derives from the inputs of a table. config/formula.py parses its text."""
