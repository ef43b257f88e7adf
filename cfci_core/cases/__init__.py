"""The immutable values that all other packages exchange: `Scan`, `Case`, `Subject` and `Result`."""
