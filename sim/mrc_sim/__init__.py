"""Scenarios, fabric, hosts, captures and the trace checker."""
