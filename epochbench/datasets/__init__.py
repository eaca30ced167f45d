"""Readers, generators and downloads for the data of the built-in models."""
