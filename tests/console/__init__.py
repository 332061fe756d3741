"""The console, in a browser, against the running demo."""
