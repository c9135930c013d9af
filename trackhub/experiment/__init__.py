"""Running an experiment from its options. This package only wires the others together; `runner` has the order."""
