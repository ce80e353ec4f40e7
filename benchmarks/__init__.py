"""The measurements that the manual shows. `python -m benchmarks` lists them."""
