"""`modelbay init`: turn a folder into a bundle."""
