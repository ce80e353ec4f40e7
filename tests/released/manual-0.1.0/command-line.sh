rlkit train trpo CartPole-v1 --seed 1 --n-itr 2 --log-dir data/first
rlkit resume data/first --n-itr 4
rlkit eval data/first --episodes 5
rlkit plot data -o curve.png
rlkit compare data
rlkit train trpo Pendulum-v1 --n-timesteps 4e3 --step-size 0.02 --policy-args '{"hidden_sizes": [32]}' --env-args '{"g": 9.0}' --baseline linear
