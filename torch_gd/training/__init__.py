"""From data and options to a result: preparation, the run, sweeps, cross-validation and `partial_fit`."""
