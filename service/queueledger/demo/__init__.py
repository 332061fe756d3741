"""The demo: queueledger installed in a sandbox, with a generated month of jobs."""
