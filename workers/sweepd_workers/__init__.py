"""The sweepd worker. Nothing here is public.

worker            claims trials and talks to the server; never imports torch
└── fork server   has imported torch, and nothing of the user's
    └── supervisor    one for each trial; ends the trial's whole process tree
        └── trial     runs the user's function
"""
