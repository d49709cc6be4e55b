"""Select a penalty strength: fit a path of strengths on each fold, and compare the held-out losses."""
