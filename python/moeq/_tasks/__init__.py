"""Task scores, through lm-evaluation-harness."""
