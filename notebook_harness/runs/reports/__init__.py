"""From targets to executed notebooks, and the folder that holds them."""
