"""The contract with the host, and the driver that keeps it."""
