"""Arrow data as numpy columns. Importing any module here loads pyarrow."""
