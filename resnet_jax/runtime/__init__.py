"""The machine under a run: devices, precision, caches and trace annotations."""
