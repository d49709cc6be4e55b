"""What a fit returns: the model, its metrics, its diagnostics and its summary."""
