"""What a case measured, what is expected of it, and how both are stored."""
