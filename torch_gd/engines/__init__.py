"""Engines compute gradients and apply updates: with hand-derived formulas, or with autograd."""
