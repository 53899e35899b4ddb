"""`pack`: whole examples packed into rows of one length."""
