"""`ArrayWriter`: a job's outputs, from the devices back to the host."""
