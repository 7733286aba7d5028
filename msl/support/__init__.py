"""What every other package needs and none owns: files, units, TOML, the console and deadlines."""
