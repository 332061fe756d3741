"""GPU activity: how much of what was allocated was used, as far as samples show."""
