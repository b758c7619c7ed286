"""The HTTP routes. They check access and arguments, and leave the rest to `sweeps` and `queue`."""
