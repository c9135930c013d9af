"""The supervised trainer and evaluator, and their steps."""
