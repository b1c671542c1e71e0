def pytest_itemcollected(item):
    """A scripted test on the RTL of a large preset is long: it waits minutes for Verilator."""
    scenario = getattr(item.function, "scenario", None)
    if scenario and scenario.nic.preset != "tiny" and item.callspec.params["engine"] != "golden":
        item.add_marker("long")
