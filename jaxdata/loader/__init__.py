"""The loops that users run."""
