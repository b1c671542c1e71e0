"""A simulated host: its memory, and the driver on its NIC."""
