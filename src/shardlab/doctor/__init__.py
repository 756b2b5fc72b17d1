"""The self-tests of `shardlab doctor`. `self_tests` lists them, and `runner` runs them."""
