"""Compares a parallel model with the plain one. Start reading at `matches`.

The verdict rests on the loss and the parameters' gradients alone (`step`, `shards`, `verdict`). Only after a
failure do both models run again, to find the module at fault (`recording`, `layouts`, `search`, `causes`).
"""
