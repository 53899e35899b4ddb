"""`Dataset`, and the sources that are made from other sources."""
