"""The tools behind docs/verification.md. They are not shipped: run `python -m verification`."""
