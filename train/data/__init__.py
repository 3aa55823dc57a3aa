"""From users' files to batches: files, records, tokenizing, shards, corpus, windows."""
