"""Batches that each come from one bucket of examples."""
