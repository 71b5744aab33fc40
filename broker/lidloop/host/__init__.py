"""Operating system integration: paths, supervision, keyring, sleep, notifications and autostart."""
