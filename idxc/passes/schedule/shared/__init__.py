"""What the schedules of all targets are built from."""
