"""Packets, and their bytes on the wire."""
