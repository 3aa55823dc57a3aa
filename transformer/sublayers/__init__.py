"""Built-in parts, one to a file, written with public names only. `part_records.BUILT_IN` lists them."""
