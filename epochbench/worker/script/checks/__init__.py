"""What a rank can find wrong with a script."""
