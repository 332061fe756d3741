"""queueledger on a sandbox: installed and ready to run, or running on a generated month."""
