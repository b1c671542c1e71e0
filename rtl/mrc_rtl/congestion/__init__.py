"""Congestion control: signals in, window out."""
