"""A sweep's results: the results.json schema, engine selection, regression gates and the output layout."""
