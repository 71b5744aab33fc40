"""One module for each family of package managers."""
