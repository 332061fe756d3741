"""Turns NamespaceQueues into grants and mirrors. It needs only the API server."""

from queueledger.reconciler.tree.controller import run_tree

__all__ = ["run_tree"]
