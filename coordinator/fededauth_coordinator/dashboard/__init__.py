"""A read-only web page about a coordinator's state folder. No torch."""
