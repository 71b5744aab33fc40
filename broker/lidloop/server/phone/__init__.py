"""Notifications on a phone, and answers from it, through an ntfy server."""
