"""The adapter: its state, rollback and saving, the wrapped model, and its inputs."""
