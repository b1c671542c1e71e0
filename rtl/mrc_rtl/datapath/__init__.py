"""Lanes: payload between host memory and the MACs."""
