"""The workers that run one revision, and the queue in front of them."""
