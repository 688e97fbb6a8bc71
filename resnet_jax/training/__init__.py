"""The train step, and the run around it."""
