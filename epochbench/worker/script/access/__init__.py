"""What a script reads and writes, as seen from inside its process."""
