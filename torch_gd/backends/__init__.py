"""The back ends, which compute passes and steps.

`reference` defines the correct results, the other back ends compute them faster, and `selection` selects one.
"""
