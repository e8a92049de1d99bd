"""What `compat.trl.patch` puts in the place of TRL's two functions. Nothing here imports TRL."""
