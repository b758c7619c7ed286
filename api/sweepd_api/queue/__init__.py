"""The lease queue. Every change to the state of a trial or a sweep is made here, under these promises:

1. A trial has one holder at a time.
2. A write needs the holder's token. Once the trial has been taken from it, its writes change nothing.
3. A repeated claim or write is applied once.
4. A trial whose lease runs out is queued again, at no cost to the budget, until it has lost too many workers.
5. An ended trial or sweep stays as it ended.
"""
