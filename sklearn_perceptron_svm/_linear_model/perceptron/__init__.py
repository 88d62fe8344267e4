"""The perceptron's solver. `training.train_perceptron` is its entry point."""
