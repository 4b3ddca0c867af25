"""The stages of `pick`."""
