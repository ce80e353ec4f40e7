"""Experience as arrays: paths, episodes, advantages, minibatches and replay."""
