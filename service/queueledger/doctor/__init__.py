"""Checking an installation. No check changes anything."""
