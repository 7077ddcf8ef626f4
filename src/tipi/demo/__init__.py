"""What `tipi demo` does."""
