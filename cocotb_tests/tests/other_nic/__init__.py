"""An MRC device that shares no protocol code with our NIC, for testing the conformance suite.

It can break one rule at a time. Each switch has the name of the test that is to notice.
"""
