"""Dialogs, and the form fields that they share."""
