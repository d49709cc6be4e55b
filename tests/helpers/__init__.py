"""Independent reference solutions, random test cases, and a mock GPU."""
