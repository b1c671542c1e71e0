"""Serving NICs to other processes, and putting them on Linux interfaces."""
