"""`bench align`: the scan of miRanda (Enright et al., 2003), without its free-energy filter."""
