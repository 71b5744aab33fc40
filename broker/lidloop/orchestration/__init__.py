"""Goals at run time: their launch, their runs, the user's operations on them, and their cleanup."""
