"""What every layer may use: errors, files, devices, registries, and containers of tensors."""
