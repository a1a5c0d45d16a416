"""`modelbay batch`: read a file's rows, have a backend answer them, and write the answers in order."""
