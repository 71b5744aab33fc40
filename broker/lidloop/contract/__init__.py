"""The user's input: goal files, configuration, budget amounts, roles and permission rules."""
