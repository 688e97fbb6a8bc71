"""What a reader raises."""


class TraceError(Exception):
    """The rest of a sentence that begins with the file's name."""
