"""The classes that strategy files build on."""
