"""Groups, shards and collectives. Nothing here knows about kernels, or whether the ranks are virtual."""
