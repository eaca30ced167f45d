"""What a case is asserted against."""
