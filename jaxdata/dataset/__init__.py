"""What a dataset is, and the ways to derive one from another."""
