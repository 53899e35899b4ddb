"""Where bytes come from: file lists, byte ranges, indexes and downloads."""
