"""The tray app, a Qt client of the broker."""
