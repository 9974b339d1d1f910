"""The network, its input features, and its files."""
