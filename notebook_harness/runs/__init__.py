"""From command-line targets to files."""
