"""What every layer may use: the error type, safe writing of files, and devices."""
