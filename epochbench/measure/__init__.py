"""What runs inside a rank. The pytest process never imports this, as it needs torch."""
