"""The tools behind docs/results/verification.md.

They are not shipped: run `python -m verification`.
"""
