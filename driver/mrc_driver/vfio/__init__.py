"""A NIC on PCIe, reached through Linux's VFIO."""
