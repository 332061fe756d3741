"""Turns NamespaceQueues into grants and mirrors. It needs only the API server."""
