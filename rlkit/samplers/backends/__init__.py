"""Where the step loop runs: in the learner's process, in workers, or on Ray."""
