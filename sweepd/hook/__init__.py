"""The hook that sweepd puts in a command's Python interpreter, to know what it could only guess from outside.

That interpreter may lack sweepd and be as old as 3.7. So this package imports itself by relative names, and at its
start nothing that the interpreter has not loaded already. It waits for the script to import a library before it
touches that. `sweepd.scripts.hooking` is the other end.
"""
