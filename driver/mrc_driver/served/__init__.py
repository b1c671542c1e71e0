"""A client of `mrc serve`. docs/design/server.md has the protocol."""
