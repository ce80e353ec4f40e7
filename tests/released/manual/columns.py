from rlkit import load_progress, logger

logger.add_tabular_output("table.csv")
with logger.tabular_prefix("Critic"):
    logger.record_tabular("Loss", 0.25)
logger.record_tabular_misc_stat("Height", [1.0, 2.0, 6.0])
logger.dump_tabular()
logger.remove_tabular_output("table.csv")
assert load_progress("table.csv")["HeightAverage"] == 3

from rlkit import train

logger.add_tensorboard_output()
run_dir = train("trpo", "CartPole-v1", n_itr=1, batch_size=256, n_parallel=1)
logger.remove_tensorboard_output()
assert list(run_dir.glob("tensorboard/events.out.tfevents.*"))

rows = []
logger.add_tabular_output(rows.append)
logger.record_tabular("Loss", 0.5)
logger.dump_tabular()
logger.remove_tabular_output(rows.append)
assert rows == [{"Loss": 0.5}]
