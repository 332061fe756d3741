"""The web console: pages that show what the API answers to the person signed in."""
