"""The source protocol, the base for views, and the requests and batches that pass between them."""
