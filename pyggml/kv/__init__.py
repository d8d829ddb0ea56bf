"""The KV cache, which docs/kv-cache.md explains. From the top:

cache.py        `ctx.cache`, as callers see it; state.py saves it, and shift.py moves positions
disk/           the prompt cache on disk; transfer.py takes a sequence's rows out of the store and into it
sequence.py     the runtime's handle on one sequence
appending.py    a call's new tokens; room.py makes room for them
reuse.py        stored prefixes, which prefixes.py keeps in a tree
store.py        all of the following together, kept consistent
cells.py        who owns which cell; buffers.py has the keys and values, and recurrent.py the states
layouts.py      what a layer declares that it keeps
"""
