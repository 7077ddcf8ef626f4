"""Test-time adaptation for PyTorch."""
