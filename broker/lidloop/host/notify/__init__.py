"""Desktop notifications, used by both the broker and the tray app."""
