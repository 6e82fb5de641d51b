"""The coordinator: runs rounds, checks and aggregates updates, and signs releases."""
