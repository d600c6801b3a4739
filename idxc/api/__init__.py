"""What Python users call: compiled functions, and Jacobians."""
