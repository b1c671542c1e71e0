"""The side that sends writes and repairs loss."""
