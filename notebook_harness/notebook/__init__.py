"""Views of results: notebooks, HTML and figures."""
