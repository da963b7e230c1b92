"""Every server process imports this as it starts. LMCache's server has no other hook."""

import sys

if "lmcache.cli.main" in sys.orig_argv:
    from benchmarks.scale.pacing import Stream, own_ledger
    from benchmarks.scale.server import lmcache_copies

    lmcache_copies.install(Stream(own_ledger()))
