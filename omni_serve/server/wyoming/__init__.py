"""Wyoming, the protocol of Home Assistant's voice services. It needs the extra `wyoming`."""
