"""What goes wrong in a simulation, by the exit status it leads to."""

from mrc_fpga.errors import InputError

__all__ = ["InputError", "Violation"]


class Violation(Exception):
    """A NIC broke a rule of its buses or rings. Exit status 1."""
