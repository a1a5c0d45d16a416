"""What a plugin implements and is given, and the catalog that finds the installed ones."""
