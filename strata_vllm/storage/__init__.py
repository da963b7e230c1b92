"""Where bytes rest: the DRAM pool, the extent format, the folder and its files."""
