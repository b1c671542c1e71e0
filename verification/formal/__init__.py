"""Proofs about the RTL's own blocks, with Yosys, smtbmc and Yices."""
