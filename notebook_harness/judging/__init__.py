"""The one engine behind every verdict: points, references, bounds, excuses, comparisons and results."""
