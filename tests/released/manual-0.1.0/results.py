from rlkit import compare, load_runs, plot, report, train

for step_size in (0.01, 0.05):
    for seed in (1, 2):
        train("trpo", "CartPole-v1", step_size=step_size, seed=seed, n_itr=2, batch_size=256, n_parallel=1)

runs = load_runs("data")
plot(runs, ["AverageReturn", "MeanKL"], output="curves.png")
table = compare(runs)
print(table.format("markdown"))
assert [row["group"] for row in table.rows] == ["step_size=0.01", "step_size=0.05"]
report(runs, "report.html")

from matplotlib.figure import Figure

ax = Figure(figsize=(4, 3)).subplots()
plot(runs, "MeanKL", "iteration", ax=ax, statistic="iqm", where={"step_size": 0.01})
ax.set_yscale("log")
