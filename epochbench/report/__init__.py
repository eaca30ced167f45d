"""What people read: live progress, the closing table, and reports on saved runs."""
