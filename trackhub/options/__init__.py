"""An experiment's options: YAML files, includes, flags and references, and the schema that they are held to.

`files` and `overrides` build the tree as it is written, `references` resolves it into a `Document`, and `checks` holds
that to the `schema`. Users see a document through `Options`. Nothing here needs torch.
"""
