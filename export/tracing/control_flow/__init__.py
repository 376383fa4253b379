"""Turns Python's loops, and its branches on a tensor's value, into loops and selections in a graph.

`rewrite.py` gives the user's `for`, `while` and `if` statements hooks for the length of a trace.
A loop's body then runs with a symbolic index (`loops.py`), and a branch runs once for each side
(`branches.py`). Comparing Python's state before and after (`state.py`) shows what one pass hands to
the next (`carriers.py`), and what the sides must merge. A list whose length is symbolic remains a
Python list, with two placeholders for the elements (`sequences.py`).

The trace stays a straight line, in which marker nodes show where each loop starts and ends.
`scan_nodes.py` then moves what lies between them into the body of an ONNX `Scan`.
"""
