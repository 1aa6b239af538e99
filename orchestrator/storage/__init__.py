"""The content-addressed store, with the file locks and digests that it is built on."""
