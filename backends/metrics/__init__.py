"""The built-in ways to score a version on a labelled set."""
