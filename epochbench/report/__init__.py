"""What people read: the table that closes a run, and reports on saved runs."""
