"""The one loop: select, compile, verify, time."""
