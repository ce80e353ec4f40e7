"""Recording a call of torch code, and replaying it in NumPy, as machine code or as a CUDA graph.

With small networks the cost of torch is the number of calls, and a replay makes far cheaper ones.

- units.py: `traceable`, and the replay of a marked function that takes gradient steps.
- marks.py: the rule for which code may be recorded.
- replayer.py: decides whether a call is replayed, recorded, or run in torch.
- record.py: records one call, builds its program, checks that (check.py), and replays it.
- rows.py: the same for a function without effects and for any number of rows, such as an actor.
- reuse.py: hands a program on to an equal record.
- recorder.py: notes torch's operations (conversions.py) and writes (writes.py) as a graph
  (graph.py). effects.py has what a replay must do besides.
- search.py: finds what the call reads, by the names in its code (code_names.py). What is not
  watchable or pure (watchable.py) keeps the call from being replayed.
- guards.py: notices when any of that has changed.
- program.py: turns a graph into a list of NumPy calls (values.py), by the table in ops.py.
- native/: turns those calls into machine code.
- gpu_record.py: records and checks a call on a GPU, whose program is a CUDA graph (cuda_graph.py).
- graphed.py: the same for a function that takes no steps, such as acting on a GPU.
- unwaited.py: puts off those of torch's checks for which the host would wait for a GPU.

A program and its graph need neither torch nor Numba, so a worker can replay without them.
"""
