"""The objective and the sampling plan: hypotheses, losses, penalties, schedules and row orders."""
