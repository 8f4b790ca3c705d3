"""What `fade join` runs: a node that calls the SuperLink, and a process for each of its jobs.

It takes the place of Flower's SuperNode, which would hold each message once more.
"""
