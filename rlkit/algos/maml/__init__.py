"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017)."""
