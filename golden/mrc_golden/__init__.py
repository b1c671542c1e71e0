"""The golden model: MRC 1.0 as plain Python, with no I/O and no clock.

Comments and docstrings say where each rule comes from:

`7.4.5:` is a clause of the OCP MRC specification, revision 1.0.
`UEC 3.6.13.6:` is a clause of the Ultra Ethernet specification, which defines NSCC. We have read it
only in a third party's translation.
`Policy:` is our own choice, where the specification leaves one. A peer may do otherwise.
`Policy, against 7.4.4:` is a choice that departs from the letter of that clause.

Where MRC defers to InfiniBand, the MRC clause that does so is cited. Registers, commands, rings and
counters are this NIC's own, and carry no mark.
"""
