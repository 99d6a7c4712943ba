"""A machine at the far end of a byte stream, such as an SSH session or a Ray actor."""

from pathlib import Path

PACKAGE = Path(__file__).parents[2]
"""A machine is sent this very nestrl, less whatever matches `NOT_SENT`."""
NOT_SENT = ("__pycache__", "agent-*")
