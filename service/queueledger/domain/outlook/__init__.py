"""The queues as they stand, who waits in them, and why."""
