"""Faults in a user's data. Each message names the file or folder, and says what to do."""


class DataError(ValueError):
    pass


class NotADatasetError(DataError):
    """The path is missing, empty, still an archive, or in no layout that we know."""


class UnreadableImageError(DataError):
    """A fault of one image, which is the same every time that it is read."""
