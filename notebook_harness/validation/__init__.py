"""From a spec to a report."""
