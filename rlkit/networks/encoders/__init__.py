"""The networks that turn observations into features: an MLP, convolutions, and recurrent layers."""
