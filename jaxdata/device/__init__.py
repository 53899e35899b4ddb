"""Which rows this host needs, and how they reach its devices."""
