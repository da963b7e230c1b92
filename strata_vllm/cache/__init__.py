"""What is stored in DRAM and on disk. `CacheManager` changes it, and policies choose how."""
