"""Servers that run as children of this process, and the programs they need."""
