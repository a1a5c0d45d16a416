"""Read CSV as spreadsheets save it, a row at a time. The worker, the server and the client all use it."""
