"""What puts rows on a disk."""
