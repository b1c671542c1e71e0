"""Thin wrappers that put the core on a board, and the flows that build them."""
