"""Registers, commands and rings."""
