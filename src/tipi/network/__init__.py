"""The user's model made adaptable: norm layers, statistics, outputs and precision."""
