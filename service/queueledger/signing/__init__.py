"""Signing closes, with a key that is kept outside the database and the log."""
