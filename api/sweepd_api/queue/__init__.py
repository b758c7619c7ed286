"""The lease queue. Every change to the state of a trial or a sweep is made here, under these promises:

1. A trial has one holder at a time.
2. A write needs the holder's token. Once the trial has been taken from it, its writes change nothing.
3. A repeated claim or write is applied once.
4. A trial whose lease runs out is queued again from its newest checkpoint, at no cost to the budget, until it has
   lost too many workers. Its curves go back with it.
5. An ended trial stays as it ended. So does a sweep, but that a retry or an edit reopens a finished one.
6. No row points to a file that is not whole.
"""
