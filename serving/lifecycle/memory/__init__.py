"""The memory budget: which backends have workers, when not all of them fit."""
