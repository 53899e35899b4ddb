"""`from_arrays`: arrays in memory or on disk."""
