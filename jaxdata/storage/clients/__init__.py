"""How each kind of server is asked for a listing, a file's facts, and a range of one version."""
