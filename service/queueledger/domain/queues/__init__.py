"""Queue names, trees, quota, mirrors, and why a job waits."""
