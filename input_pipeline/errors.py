"""Faults in a user's data."""


class DataError(ValueError):
    """The message names the file or folder, and says what to do."""
