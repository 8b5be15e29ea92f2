"""One rank's training, written as a Paddle user would write it, for both GPUs and CPUs."""
