"""What a run means: why each flow took its time, which links were hot, and what was missed."""
