"""Reading GPU activity from Prometheus, recording it by the hour, and reporting it."""
