"""One rank's training, written as a Paddle user would, and the same on GPUs and CPUs."""
