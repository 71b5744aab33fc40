"""The theme, and the basic widgets and layouts that every window uses."""
