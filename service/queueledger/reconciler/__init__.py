"""The reconciler: what is written back to the cluster."""
