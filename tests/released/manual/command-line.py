from rlkit import train

train("vpg", "CartPole-v1", n_itr=2, batch_size=200, n_parallel=1, console="line")
