"""Measuring an agent: `evaluate`, `compare`, `replay` and `noise`."""
