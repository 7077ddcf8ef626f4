"""What `tipi predict` does: files in, one row per image out."""
