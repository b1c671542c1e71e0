"""What the user can put right. The command line prints it, and exits with status 2."""


class InputError(Exception):
    """Bad input, or a missing tool."""


class ToolError(InputError):
    """A program is missing, or failed."""


class TooOld(ToolError):
    """A program is there, but lacks what we need of it."""


class ExportError(InputError):
    """The design holds something that the export cannot write."""


class NotEquivalent(Exception):
    """A proof failed. Not bad input: the command line exits with status 1."""
