"""Tenants' queue trees: what they ask for, what they are granted and how it is mirrored."""
