"""Files: where they go, and how they are written whole, guarded, checked and locked."""
