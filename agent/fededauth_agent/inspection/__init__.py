"""Judge a lot of parts with a release. It needs neither torch nor a network."""
