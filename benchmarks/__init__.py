"""Speed, as ratios measured side by side in one run. See docs/reference/performance.md."""
