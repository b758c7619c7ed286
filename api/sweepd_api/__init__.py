"""The sweepd server: routes -> sweeps and queue -> store and search. Nothing here is public."""
