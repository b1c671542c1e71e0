"""What goes wrong in a simulation, by the exit status it leads to."""


class InputError(Exception):
    """Bad input or a missing tool: the user can put it right. Exit status 2."""


class Violation(Exception):
    """A NIC broke a rule of its buses or rings. Exit status 1."""
