"""Views of result records."""
