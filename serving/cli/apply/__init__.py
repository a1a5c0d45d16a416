"""`modelbay apply`: make running servers match a file."""
