"""The error that a subcommand raises for a mistake of the user's."""


class UsageError(Exception):
    """A bad argument or input file. `main` prints it as one line on stderr and exits with 2."""
