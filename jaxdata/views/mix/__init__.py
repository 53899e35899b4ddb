"""`mix`: rows drawn from several datasets by weight."""
