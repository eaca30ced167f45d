"""Keeps a script's writes away from the user's files. docs/script-safety.md has the levels."""
