"""One reader per format. Each returns a `source.Source` and knows nothing of the store."""
