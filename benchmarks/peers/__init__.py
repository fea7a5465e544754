"""Other frameworks on our workloads.

`catalog` and `install` run in our environment. The rest run in the peers', without torchbeast.
"""
