"""The typed recipe schema and its loading."""
