"""Training data: matrix storage formats, in-memory and streamed datasets, and the preconditioner."""
