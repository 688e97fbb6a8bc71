"""The networks. Linen stays in this package; everything above it sees trees and functions."""
