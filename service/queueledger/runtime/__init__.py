"""The wiring: which adapters each role gets, and how the process starts and stops."""
