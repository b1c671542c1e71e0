"""The engine that admits writes and acknowledges them."""
