"""The options, and the five levels that set them."""
