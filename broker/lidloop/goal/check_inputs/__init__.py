"""Check inputs: the files, and parts of files, that decide a check, as opposed to the code under test."""
