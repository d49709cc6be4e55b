"""Reports on training: the progress bar, TensorBoard, plots and the step table."""
