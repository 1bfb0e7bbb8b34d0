"""Capture: the elementwise calls of a module's own `forward`, run as one kernel."""
