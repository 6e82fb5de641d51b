"""The agent: runs at a site, gets its tag, and trains when it is chosen."""
