"""Identities, envelopes, messages, tags and blob transfer. No network I/O."""
