"""The engine that sends writes and repairs loss."""
