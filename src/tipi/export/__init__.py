"""What `tipi export` does: an adapted model as a file that runs without this library."""
