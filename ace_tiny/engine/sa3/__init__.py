"""A Stable Audio 3 checkpoint running on a device."""
