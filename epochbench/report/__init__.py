"""What people read: live progress and the closing table."""
