"""The side that admits writes and acknowledges them."""
