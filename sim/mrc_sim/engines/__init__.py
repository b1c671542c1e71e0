"""What supplies a simulation's NICs and moves its time: golden models, or the RTL."""
