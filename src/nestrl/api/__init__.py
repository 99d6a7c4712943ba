"""The Python API. Each function is one command, and imports only what that command needs."""
