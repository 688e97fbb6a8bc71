"""What we are timed against: the same work in PyTorch."""
