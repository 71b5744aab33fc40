"""Displays the broker's notifications on the desktop."""
