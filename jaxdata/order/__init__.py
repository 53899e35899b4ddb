"""Which example comes at which position."""
