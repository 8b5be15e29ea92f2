"""`ampcheck pr`: may this change to Paddle merge? docs/pr-gate.md says how it decides."""
