"""`bench reconstruct`: the Feldkamp-Davis-Kress method for a cone beam."""
