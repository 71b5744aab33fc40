"""Installs the dependencies that a goal adds or changes, without giving a session the network."""
