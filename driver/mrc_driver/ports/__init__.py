"""`Nic.ports`: each plane's link, and the frames on it that are not MRC."""

from mrc_driver.ports.ports import PORT_EVENTS, Ports

__all__ = ["PORT_EVENTS", "Ports"]
