"""Recording a call of torch code, and replaying it in NumPy.

With small networks the cost of torch is the number of calls, and a replay makes far cheaper ones.

- marks.py: `traceable`, and the rule for which code may be recorded.
- record.py: runs a call in torch, and notes its operations as a graph (graph.py).
- search.py: finds what the call reads, by the names in its code (code_names.py). What is not
  watchable or pure (watchable.py) keeps the call from being replayed.
- guards.py: notices when any of that has changed.
- program.py: turns a graph into a list of NumPy calls, by the table in ops.py.
- check.py: holds a program to what torch computed.
- rows.py: a graph for any number of rows, as actors and Fisher products need.

graph.py, program.py, values.py and ops.py do not import torch, so a worker can replay without it.
"""
