"""The authenticator: screens embeddings against a golden set, and signs tags."""
