"""The package mirror, which answers a sandbox's requests to a registry from responses recorded earlier."""
