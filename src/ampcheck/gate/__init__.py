"""`ampcheck pr` decides whether a change to Paddle may merge. See docs/pr-gate.md."""
