"""Models of rows and columns: read records, check each alone, run them as one table, and answer."""
