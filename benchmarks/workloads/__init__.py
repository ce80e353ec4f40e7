"""What is timed, as each library does it. A peer runs these in its own environment, without rlkit.

A workload is a function that goes on for ever. After each iteration it calls its first argument,
`tick(total env steps, the returns of the new episodes)`.
"""
