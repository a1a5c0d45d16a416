"""Read labelled sets. The client uses this too, so it imports neither `settings` nor `storage`."""
