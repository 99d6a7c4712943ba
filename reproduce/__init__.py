"""The published experiment. `make reproduce` runs it, and docs/results.md has its figures."""
